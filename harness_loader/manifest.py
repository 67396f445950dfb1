"""`harness.toml`, read by the same rules at build and at boot."""

import encodings.utf_8_sig  # noqa: F401  PID 1 can import nothing by the time it reads one.
import os
import posixpath
import re
import tomllib
from collections.abc import Iterable

import msgspec

FILENAME = "harness.toml"
MAX_SIZE = 64 << 10

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
# A harness may not be mounted on or below these.
_KERNEL_TREES = ("/proc", "/sys", "/dev")
# It may be mounted below these, but would hide the system if mounted on them.
_SYSTEM_FOLDERS = frozenset(
    {"/", "/bin", "/etc", "/home", "/lib", "/lib64", "/root", "/run", "/sbin", "/tmp", "/var"}
    | {"/usr", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/sbin"}
)


class HarnessError(ValueError):
    """A manifest or a set of harnesses is wrong. The message names the source."""


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    mount: str

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"`name` must be 1 to 48 of A-Z a-z 0-9 _ . -, not {self.name!r}")
        if not self.mount.startswith("/") or "\0" in self.mount or ".." in self.mount.split("/"):
            raise ValueError(f"`mount` must be an absolute path without '..', not {self.mount!r}")
        check_mount_point(self.mount_point)

    @property
    def mount_point(self) -> str:
        return posixpath.normpath("/" + self.mount.lstrip("/"))


def check_mount_point(path: str) -> None:
    if path in _SYSTEM_FOLDERS or any(_within(path, tree) for tree in _KERNEL_TREES):
        raise HarnessError(f"`mount` would hide {path}: choose a folder such as /opt/NAME")


def parse(data: bytes, source: str) -> Manifest:
    if len(data) > MAX_SIZE:
        raise HarnessError(f"{source}: larger than {MAX_SIZE} bytes")
    try:
        return msgspec.convert(tomllib.loads(data.decode("utf-8-sig")), Manifest)
    except UnicodeDecodeError as error:
        raise HarnessError(f"{source}: save it as UTF-8 ({error})") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise HarnessError(f"{source}: {error}") from None


def load(folder: str | os.PathLike[str], source: str | None = None) -> Manifest:
    path = os.path.join(folder, FILENAME)
    with open(path, "rb") as file:
        return parse(file.read(MAX_SIZE + 1), source or path)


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


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")
