"""Finding the images that a Dockerfile names, which the host has to pull before the build.

This runs nothing, and checks only platforms. The builder in the guest interprets the file.
"""

import re
from collections.abc import Iterator, Mapping

from keelvm_build.architectures import ALL, HOST, Arch

_ESCAPE = re.compile(r"(?:#\s*\w+\s*=.*\n)*?#\s*escape\s*=\s*`", re.IGNORECASE)
# Quoted text is matched too, so that a `<<` in it is passed over.
_HEREDOC = re.compile(r"""(?<!\S)\d*<<-?(["']?)([\w.-]+)\1|"[^"]*"|'[^']*'""")
_ARGUMENT = re.compile(r"""(\w+)(?:=((?:"[^"]*"|'[^']*'|[^\s"'])*))?""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^{}]*))?\})")
_MAX_VALUE = 4096  # Or each ARG could double the one before.


def find(
    text: str, given: Mapping[str, str], target: str | None, arch: Arch = HOST
) -> dict[str, str]:
    """Those in FROM, `COPY --from` and `RUN --mount`, of the stages that `target` needs.

    The keys are as they are written, and the values have their variables replaced.
    Raises `BuildError` if a FROM asks for its image in another architecture.
    """
    platform = {"PLATFORM": f"linux/{arch.name}", "OS": "linux", "ARCH": arch.name, "VARIANT": ""}
    built_in = {side + key: platform[key] for side in ("BUILD", "TARGET") for key in platform}
    values = for_bases = {**built_in, **given}  # Only the ARGs before the first FROM reach one.
    stages: list[dict[str, str | int]] = []  # What each takes from: images, and earlier stages.
    numbers: dict[str, int] = {}
    platforms: list[str] = []  # What each stage's FROM asks for.
    for keyword, rest in _instructions(text):
        flags, words = _split_flags(rest)
        if keyword == "ARG":
            for found in _ARGUMENT.finditer(rest):
                if found[1] not in given and found[2] is not None:
                    values[found[1]] = _expand(found[2], values)
        elif keyword == "FROM" and words:
            base, values = _expand(words[0], for_bases), dict(for_bases)
            stages.append({words[0]: numbers.get(base.lower(), base)})
            asked = (flag.partition("=")[2] for flag in flags if flag.startswith("--platform="))
            platforms.append(_expand(next(asked, ""), for_bases))
            for name in (str(len(stages) - 1), *words[2:3]):
                numbers[name.lower()] = len(stages) - 1
        elif stages:
            for word in re.findall(r"(?:--|[=,])from=([^,\s]+)", " ".join(flags)):
                source = _expand(word, values)
                stages[-1][word] = numbers.get(source.lower(), source)
    needed = {numbers.get((target or "").lower(), len(stages) - 1)}
    images = {}
    for number in reversed(range(len(stages))):
        if number not in needed:
            continue
        for position, (word, taken) in enumerate(stages[number].items()):
            if isinstance(taken, int):
                needed.add(taken)
            elif taken not in ("scratch", ""):
                images[word] = taken
                if position == 0:  # The stage's base.
                    _check_platform(platforms[number], taken, arch)
    return images


def _check_platform(platform: str, base: str, arch: Arch) -> None:
    """Docker takes `linux/arm64/v8`, `linux/aarch64` and `arm64` alike."""
    named = platform.lower().removeprefix("linux").strip("/").partition("/")[0]
    found = next((each.name for each in ALL if named == each.machine), named)
    if found not in ("", arch.name):
        arch.refuse(f"`FROM --platform={platform[:50]} {base[:200]}`", found[:50])


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each with its lines joined, and without its heredocs."""
    escape = "`" if _ESCAPE.match(text) else "\\"
    lines, parts = iter(text.split("\n")), []
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        parts.append(line.removesuffix(escape))
        if line.endswith(escape):
            continue
        keyword, rest, *_ = *" ".join(parts).split(maxsplit=1), "", ""
        parts.clear()
        if keyword.upper() in ("RUN", "COPY", "ADD", "ONBUILD"):
            for end in filter(None, (found[2] for found in _HEREDOC.finditer(rest))):
                next((body for body in lines if body.lstrip("\t") == end), None)
        yield keyword.upper(), rest


def _split_flags(rest: str) -> tuple[list[str], list[str]]:
    words = rest.split()
    count = next((n for n, word in enumerate(words) if not word.startswith("--")), len(words))
    return words[:count], words[count:]


def _expand(word: str, values: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        value = values.get(found[1] or found[2], "")
        other = _VARIABLE.sub(replace, found[4] or "")
        return {"-": value or other, "+": value and other}.get(found[3], value)[:_MAX_VALUE]

    return re.sub("[\"']", "", _VARIABLE.sub(replace, word[:_MAX_VALUE]))[:_MAX_VALUE]
