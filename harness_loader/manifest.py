"""`harness.toml`, read by the same rules at build and at boot."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from . import toml
from .image import is_variable

FILENAME = "harness.toml"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
_NAME_RULE = "1 to 48 of A-Z a-z 0-9 _ . -, starting with a letter or digit"
# A harness may not be mounted on or below these.
_KERNEL_TREES = ("/proc", "/sys", "/dev")
# It may be mounted below these, but would hide the system if mounted on them.
_SYSTEM_FOLDERS = frozenset(
    {"/", "/bin", "/etc", "/home", "/lib", "/lib64", "/root", "/run", "/sbin", "/tmp", "/var"}
    | {"/usr", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/sbin", "/keelvm", "/.keelvm"}
)
_POLICIES = ("on-failure", "always", "never")

Command = str | list[str]


class HarnessError(ValueError):
    """A manifest or a set of harnesses is wrong. The message names the source."""


class Ready(Struct, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    file: str | None = None
    command: Command | None = None
    timeout: Annotated[float, Meta(gt=0)] = 120.0

    def __post_init__(self) -> None:
        if [self.port, self.file, self.command].count(None) != 2:
            raise ValueError("expected exactly one of `port`, `file` and `command`")
        if self.file is not None and (not self.file.startswith("/") or "\0" in self.file):
            raise ValueError(f"`file` must be an absolute path, not {self.file!r}")
        _check_command(self.command)


class Manifest(Struct, frozen=True):
    name: str
    mount: str
    path: str | list[str] = []
    command: Command | None = None
    env: dict[str, object] = {}  # Checked below, since msgspec would not name the variable.
    user: str | int | None = None
    workdir: str | None = None
    restart: str | None = None
    ready: Ready | None = None

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"`name` must be {_NAME_RULE}, not {self.name!r}")
        if not self.mount.startswith("/") or "\0" in self.mount or ".." in self.mount.split("/"):
            raise ValueError(f"`mount` must be an absolute path without '..', not {self.mount!r}")
        check_mount_point(self.mount_point)
        if any(":" in folder or "\0" in folder for folder in self.search_path):
            raise ValueError("`path` must be a list of folders with no ':' in them")
        _check_command(self.command)
        for key in ("env", "user", "workdir", "restart", "ready"):
            if self.command is None and getattr(self, key) not in (None, {}):
                raise ValueError(f"`{key}` is about a service, so `command` is expected too")
        if self.restart not in (None, *_POLICIES):
            raise ValueError(f"`restart` must be {' or '.join(_POLICIES)}, not {self.restart!r}")
        for name, value in self.env.items():
            if type(value) not in (str, int):
                raise ValueError(f"`env.{name}`: expected a string, so put it in quotes")
            if not is_variable(name, str(value)):
                raise ValueError(f"`env` cannot hold {name!r}")

    def resolve(self, path: str) -> str:
        """A relative path starts at the harness's own folder."""
        return posixpath.normpath(posixpath.join(self.mount_point, path))

    @property
    def search_path(self) -> list[str]:
        return list(map(self.resolve, [self.path] if isinstance(self.path, str) else self.path))

    @property
    def mount_point(self) -> str:
        return posixpath.normpath("/" + self.mount.lstrip("/"))


def check_mount_point(path: str) -> None:
    if path in _SYSTEM_FOLDERS or any(_within(path, tree) for tree in _KERNEL_TREES):
        raise HarnessError(f"`mount` would hide {path}: choose a folder such as /opt/NAME")


def parse(data: bytes, source: str) -> Manifest:
    try:
        return toml.decode(data, Manifest)
    except ValueError as error:
        raise HarnessError(f"{source}: {error}") from None


def load(folder: str | os.PathLike[str], source: str | None = None) -> Manifest:
    path = os.path.join(folder, FILENAME)
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a FIFO would wait for a writer.
        raise HarnessError(f"{source or path}: not a regular file")
    with open(path, "rb") as file:
        return parse(file.read(toml.MAX_SIZE + 1), source or path)


def check_together(harnesses: Iterable[tuple[str, Manifest]]) -> None:
    """Refuse two that share a name or overlap. Each comes with the name of its disk."""
    seen: list[tuple[str, Manifest]] = []
    for disk, manifest in harnesses:
        for other_disk, other in seen:
            ours, theirs = manifest.mount_point, other.mount_point
            if _within(ours, theirs) or _within(theirs, ours):
                raise HarnessError(
                    f"harness {other.name!r} on {other_disk} mounts at {theirs}, and "
                    f"{manifest.name!r} on {disk} at {ours}: mount points may not overlap"
                )
            if manifest.name == other.name:
                raise HarnessError(f"{other_disk} and {disk} both hold harness {other.name!r}")
        seen.append((disk, manifest))


def _check_command(command: Command | None) -> None:
    if command is not None and (not "".join(command).strip() or "\0" in "".join(command)):
        raise ValueError("`command` must be a list of words or a string for the shell, not empty")


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")
