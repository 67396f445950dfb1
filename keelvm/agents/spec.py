"""An agent's data file. docs/reference.md has the meaning of each key."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from harness_loader import toml

from ..config.only import parse_only
from ..errors import SandboxError

_KNOWN = Path(__file__).with_name("known")
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
VERSION = r"[A-Za-z0-9][A-Za-z0-9.+!-]{0,63}"


class Api(Struct, frozen=True, forbid_unknown_fields=True):
    keys: list[str]
    url: str
    only: list[str]
    url_variable: str | None = None
    follows: bool = True  # Whether the agent itself reads that variable.
    env: dict[str, str] = {}

    def __post_init__(self) -> None:
        if not self.keys or not all(re.fullmatch(_VARIABLE, key) for key in self.keys):
            raise ValueError("`keys` must list the names of variables, and not their values")
        if urlsplit(self.url).scheme != "https" or not self.only:
            raise ValueError("`url` must begin with https://, and `only` must have a route")
        try:
            list(map(parse_only, self.only))
        except SandboxError as error:
            raise ValueError(str(error)) from None


class Spec(Struct, frozen=True):
    unattended: str
    interactive: str | None = None
    npm: str | None = None
    pip: str | None = None
    program: str | None = None
    apis: list[Api] = []
    env: dict[str, str] = {}
    from_host: list[str] = []
    shown: list[str] = []
    conversations: str | None = None
    bring: list[str] = []
    moved: dict[str, str] = {}
    logins: list[str] = []
    drop: list[str] = []
    settings: dict[str, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        if (self.npm and self.pip) or bool(self.npm or self.pip) != bool(self.program):
            raise ValueError("expected `program` with one of `npm` and `pip`, or none of the three")
        if not re.fullmatch(r"(@\w[\w.-]*/)?\w[\w.-]*", self.npm or self.pip or "none", re.ASCII):
            raise ValueError("`npm` or `pip` must be a package's name, with no version")
        if not re.fullmatch(_NAME, self.program or "none"):
            raise ValueError(f"`program` must be a plain name, not {self.program!r}")
        for text in (*self.bring, *self.settings, *filter(None, [self.conversations])):
            if (path := PurePosixPath(text)).is_absolute() or {"..", "~"} & set(path.parts or "~"):
                raise ValueError(f"{text!r} must be a path below the home, such as .tool/file")
        if odd := [name for name in self.settings if not name.endswith((".json", ".toml"))]:
            raise ValueError(f"`settings` are for files that end in .json or .toml, not {odd[0]!r}")


class Agent(NamedTuple):
    name: str
    version: str | None
    spec: Spec


def own_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "keelvm/agents"


def every() -> dict[str, Path]:
    """A user's own file replaces ours of the same name."""
    folders = (_KNOWN, *filter(Path.is_absolute, [own_folder()]))
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.toml"))}


def load(given: str | os.PathLike[str]) -> Agent:
    """From NAME[@VERSION], or the path of a file. Only a path is looked for in this folder."""
    text, version = os.fspath(given), None
    if found := re.fullmatch(rf"(.+)@({VERSION})(?<!\.toml)", text):
        text, version = found.groups()
    if text.endswith(".toml"):
        file = Path(text).expanduser()
    elif text in (known := every()):
        file = known[text]
    else:
        raise SandboxError(
            f"there is no agent {text!r}. There are {', '.join(sorted(known))}, "
            f"and your own go into {own_folder()}"
        )
    if not re.fullmatch(_NAME, file.stem):
        raise SandboxError(f"{file}: an agent's name is up to 40 of A-Z a-z 0-9 _ . -")
    with open(file, "rb") as opened:
        try:
            spec = toml.decode(opened.read(toml.MAX_SIZE + 1), Spec)
        except ValueError as error:
            raise SandboxError(f"{file}: {error}") from None
    if version and not spec.program:
        raise SandboxError(f"{file} names no package, so there is no version to choose")
    return Agent(file.stem, version, spec)
