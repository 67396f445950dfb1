"""Where Debian's packages come from."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..host.tools import BuildError

SUITE = "trixie"
VARIABLE = "KEELVM_DEBIAN_MIRROR"


class Source(NamedTuple):
    urls: tuple[str, ...]  # The first that has the suite is used.
    suite: str
    components: tuple[str, ...] = ("main",)
    is_optional: bool = False


def chosen() -> list[Source]:
    mirror = os.environ.get(VARIABLE, "").strip()
    if mirror and not re.fullmatch(r"\w+:/\S*", mirror):
        if not (found := list(_parse(mirror if mirror.startswith("deb ") else _read(mirror)))):
            raise BuildError(f"{VARIABLE} must be a URL, or a list of sources that names a suite")
        return found
    base = (mirror or _debians_own()).rstrip("/")
    return [
        Source((base,), SUITE),
        Source((base,), f"{SUITE}-updates", is_optional=bool(mirror)),
        Source((f"{base}-security", base), f"{SUITE}-security", is_optional=bool(mirror)),
    ]


def without_login(url: str) -> str:
    return re.sub(r"(?<=//)\S*@", "", url, count=1)


def _debians_own() -> str:
    """Debian's archive by plain HTTP, as apt has it: all is signed, and a proxy can cache it."""
    from packageurl.contrib.purl2url import get_download_url

    example = urlsplit(get_download_url("pkg:deb/debian/apt@1?arch=all"))  # type: ignore[no-untyped-call]
    return f"http://{example.netloc}{example.path.partition('/pool/')[0]}"


def _read(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)  # Without the value, which may have a password.
        raise BuildError(f"{VARIABLE} is no URL, and cannot be read as a file: {reason}") from None


def _parse(text: str) -> Iterator[Source]:
    """Both of apt's formats."""
    text = re.sub(r"(?m)^#.*\n?|[ \t]#.*|[ \t]+$", "", text)
    line = r"(?m)^[ \t]*deb[ \t]+(?:\[.*?\][ \t]*)?([^\s[]+)[ \t]+(\S+)[ \t]+(.+)"
    known = rf"{line}|deb-src .*|[\w-]+:.*|[ \t].*|"
    if odd := next((one for one in text.split("\n") if not re.fullmatch(known, one)), None):
        shown = without_login(odd)[:200]
        raise BuildError(f"{VARIABLE} has a line that is not `deb URL SUITE COMPONENT`: {shown!r}")
    for url, suite, components in re.findall(line, text):
        yield Source((url.rstrip("/"),), suite, tuple(components.split()))
    for paragraph in text.split("\n\n"):
        found = re.findall(r"(?m)^([\w-]+):(.*(?:\n[ \t].*)*)", paragraph)
        fields = {name.lower(): tuple(value.split()) for name, value in found}
        if "deb" in fields.get("types", ()) and fields.get("enabled") != ("no",):
            urls = tuple(url.rstrip("/") for url in fields.get("uris", ()))
            for suite in fields.get("suites", ()):
                yield Source(urls, suite, fields.get("components", ("main",)))
