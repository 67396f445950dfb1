"""Making filesystems: squashfs for what is read-only, and ext4 for the persistent disk."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness_loader import manifest

from . import cache, tools
from .tools import BuildError

ROOT_LABEL = "keelvm"

_SQUASHFS = ["-noappend", "-quiet", "-no-progress", "-exit-on-error", "-comp", "lz4"]
_SQUASHFS += ["-mkfs-time", "0", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0"]


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` only if the block succeeds."""
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise BuildError(f"cannot write {path}: {problem}")
    with tempfile.TemporaryDirectory(prefix=".keelvm-", dir=path.parent) as scratch:
        draft = Path(scratch, "draft").absolute()
        yield draft
        cache.sync(draft)
        draft.replace(path)


def squash_tar(tar: Path, target: Path) -> None:
    # Without the export table, an overlay on it cannot keep hard links together.
    options = ["-tar", "-exports", "-root-time", "0", *_SQUASHFS]
    with open(tar, "rb") as file:
        tools.run(["mksquashfs", "-", target, *options], stdin=file.fileno())


def harness(folder: Path, target: Path) -> manifest.Manifest:
    try:
        spec = manifest.load(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise BuildError(f"{folder} is not a folder with a {manifest.FILENAME} in it") from None
    if target.resolve().is_relative_to(folder.resolve()):
        raise BuildError(f"{target} is inside {folder}, so each build would pack the one before")
    # Fixed owners and times, so that the same content builds to the same bytes.
    options = ["-all-root", "-all-time", "0", "-no-xattrs", *_SQUASHFS]
    with output(target) as draft:
        tools.run(["mksquashfs", folder.resolve(), draft, *options])
    return spec


def check_squashfs(path: Path, what: str) -> None:
    if path.is_dir():
        raise BuildError(f"{path} is a folder, and {what} is a squashfs file: see `keelvm build`")
    with open(path, "rb") as file:
        head = file.read(48).ljust(48, b"\0")
    if head[:4] != b"hsqs":
        raise BuildError(f"{path} is not a squashfs file, so it cannot be {what}")
    size, needed = path.stat().st_size, int.from_bytes(head[40:48], "little")
    if size < needed:
        raise BuildError(f"{path} is truncated: it has {size} of {needed} bytes")


def read_manifest(disk: Path) -> manifest.Manifest:
    check_squashfs(disk, "a harness disk")
    try:
        data = tools.run(
            ["unsquashfs", "-no-wildcards", "-cat", disk.absolute(), manifest.FILENAME]
        )
    except BuildError as error:
        raise BuildError(f"cannot read {manifest.FILENAME} in {disk}: {error}") from None
    return manifest.parse(data, f"{manifest.FILENAME} in {disk}")


def empty_root(target: Path, size: int) -> None:
    """A sparse ext4. The default journal of 1 GB would fill the sparse file as it is used."""
    options = ["-q", "-t", "ext4", "-L", ROOT_LABEL, "-b", "4096", "-m", "0", "-J", "size=64"]
    options += ["-E", "assume_storage_prezeroed=1,nodiscard,root_owner=0:0"]
    with output(target) as draft:
        draft.touch()
        os.truncate(draft, size)
        tools.run(["mke2fs", *options, draft])
