"""A template's steps, as a Dockerfile."""

import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ....login import LOGIN_BASH
from ...errors import ApiError
from ..http.web import Message
from ..stored import Defaults, StartCommand

FilesHash = Annotated[str, Meta(pattern=r"\A[0-9a-zA-Z_-]{1,128}\Z")]

_DEFAULT_READY = "sleep 20"
_USER = re.compile(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_GLOB = re.compile(r"[*?\[{]")
_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 2), "ENV": (2, 10_000)}
_ADD_USER = """grep -qs "^$0:" /etc/passwd || useradd -m -s /bin/bash "$0" || adduser -D "$0" """
# What programs for E2B count on. An image that lacks sudo may have no way to get it.
_PROVISION = f"""
missing=$(for name in bash sudo; do command -v $name > /dev/null || echo $name; done)
if [ -n "$missing" ]; then
    if command -v apt-get; then apt-get update -qq && apt-get install -qq $missing
    elif command -v apk; then apk add $missing
    else dnf install -y $missing; fi > /dev/null || echo Could not install $missing
fi
set -e
{_ADD_USER}
mkdir -p /etc/sudoers.d
echo "$0 ALL=(ALL:ALL) NOPASSWD: ALL" > "/etc/sudoers.d/$0"
"""


class Step(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[str] = []
    files_hash: FilesHash | None = None
    force: bool | None = False

    def __str__(self) -> str:
        shown = {"RUN": self.args[:1], "COPY": self.args[:2]}.get(self.type, self.args)
        return f"{self.type} {' '.join(shown)}"[:300]


class Recipe(Message):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: dict[str, Any] | None = None
    force: bool = False
    steps: Annotated[list[Step], Meta(max_length=1000)] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None


class Dockerfile:
    """`base` is an image's name. `inherited` is None if that is not ready for E2B's programs yet.

    The files of each COPY are expected in the context's folder that its hash names.
    """

    def __init__(self, recipe: Recipe, base: str, inherited: Defaults | None, build: str) -> None:
        self.defaults = msgspec.structs.replace(inherited or Defaults())
        self.arguments: dict[str, str] = {}  # For `--build-arg`.
        self.steps: list[int] = []  # For each line, the number of its step. The base's is 0.
        self._lines: list[str] = []
        self._number = 0
        self._active_user: str | None = None
        if not re.fullmatch(r"[\w./:@-]+", base, re.ASCII):
            raise ApiError(400, f"{base[:200]!r} is not an image's name")
        self._add(f"FROM {base}")
        if not inherited:
            self._run_as("root", ["/bin/sh", "-c", _PROVISION, "user"])
        is_forced = False
        for self._number, step in enumerate(recipe.steps, 1):
            if step.force and not is_forced:  # No later step is found in the cache either.
                self._add(f"ARG KEELVM_BUILD={build}")
                is_forced = True
            self._translate(step)
        if recipe.start_cmd or recipe.ready_cmd:
            command = recipe.start_cmd or (self.defaults.start and self.defaults.start.command)
            ready = recipe.ready_cmd or _DEFAULT_READY
            self.defaults.start = StartCommand(command=command or None, ready=ready)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def _translate(self, step: Step) -> None:
        least, most = _ARGUMENTS[step.type]
        if not least <= len(step.args) <= most or "\0" in "".join(step.args):
            raise self._refusal(f"{step.type} takes {least} to {most} arguments, with no NUL")
        first, second, *_ = *step.args, ""
        if step.type == "RUN":
            command = first if self.defaults.has_workdir else f"cd 2> /dev/null; {first}"
            self._run_as(self._checked_user(second or self.defaults.user), [*LOGIN_BASH, command])
        elif step.type == "COPY":
            self._copy(step)
        elif step.type == "ENV":
            self._env(step.args)
        elif step.type == "WORKDIR":
            self._become(self.defaults.user)  # Who gets the folders that are made.
            path = first if self.defaults.has_workdir else posixpath.join("/", first)
            self._add(f"WORKDIR {self._quoted(path)}")
            self.defaults.has_workdir = True
        else:
            self.defaults.user = self._checked_user(first)
            if (name := first.partition(":")[0]) not in ("root", "user") and not name.isdigit():
                self._run_as("root", ["/bin/sh", "-c", _ADD_USER, name])

    def _copy(self, step: Step) -> None:
        source, target, owner, mode, *_ = *step.args, "", ""
        if not step.files_hash or not re.fullmatch(r"[0-7]{0,4}", mode):
            raise self._refusal("COPY takes a hash of its files, and a mode in octal")
        # The client has sent only the files that a pattern matches, so their folder is copied.
        parts = posixpath.normpath(f"/{source}").split("/")
        plain = list(takewhile(lambda part: not _GLOB.search(part), parts))
        if not (self.defaults.has_workdir or target.startswith("/")):
            user = self.defaults.user.partition(":")[0]
            target = posixpath.join("/root" if user in ("root", "0") else f"/home/{user}", target)
        flags = f"--chown={self._checked_user(owner or self.defaults.user)}"
        # The builder reads each path as a word, as it does a variable's value.
        paths = [self._quoted(step.files_hash + "/".join(plain)).replace("$", r"\$")]
        paths.append(self._quoted(target + "/" * target.endswith("/.")))
        self._add(f"COPY {flags}{f' --chmod={mode}' * bool(mode)} {_json(paths)}")

    def _env(self, words: Sequence[str]) -> None:
        if len(words) % 2 or not all(map(_VARIABLE.fullmatch, words[::2])):
            raise self._refusal("ENV takes names of variables, each with a value")
        pairs = []
        for name, value in zip(words[::2], words[1::2], strict=True):
            if "\n" in value or "\r" in value:  # No line of a Dockerfile can hold that.
                self.arguments[argument := f"KEELVM_VALUE_{len(self.arguments)}"] = value
                self._add(f"ARG {argument}")
                value = f"${argument}"
            pairs.append(f"{name}={self._quoted(value)}")
        self._add(f"ENV {' '.join(pairs)}")

    def _run_as(self, user: str, words: Sequence[str]) -> None:
        self._become(user)
        self._add(f"RUN {_json(words)}")

    def _become(self, user: str) -> None:
        if user != self._active_user:
            self._add(f"USER {user}")
            self._active_user = user

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self.steps.append(self._number)

    def _quoted(self, text: str) -> str:
        """The text as one word of a Dockerfile, in which only variables are replaced."""
        if "\n" in text or "\r" in text:
            raise self._refusal("a path has a line break")
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'

    def _checked_user(self, user: str) -> str:
        if not _USER.fullmatch(user):
            raise self._refusal(f"{user[:100]!r} is not a user's name")
        return user

    def _refusal(self, problem: str) -> ApiError:
        return ApiError(400, f"Step {self._number}: {problem}")


def _json(words: Sequence[str]) -> str:
    """With no `<`, which the builder could take for a heredoc."""
    return msgspec.json.encode(words).decode().replace("<", r"\u003c")
