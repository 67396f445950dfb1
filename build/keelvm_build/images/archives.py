"""Reading tars and folders, as entries for a tree."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tarfile import TarFile, TarInfo
from typing import IO, cast

from .. import cache, compression, programs
from ..host import sparse, tools
from ..host.progress import Progress
from ..host.tools import BuildError
from .tree import BLOCK, MAX_ENTRIES, TAR_TYPES, XATTR, Entry, Tree, clean

_KINDS = {tar_type: kind for kind, tar_type in TAR_TYPES.items()}
# Not `trusted.`, by which an image could steer the overlay, nor another machine's labels.
_KEPT_XATTRS = (XATTR + "user.", XATTR + "security.capability")
_MAX_NUMBER = 2**32 - 1
_LEAST_SPARSE = 1 << 20
_NOT_TARS = (
    (1080, b"\x53\xef\x01\x00", "an ext4, which is for --root-disk or `keelvm build rootfs`"),
    (0, b"hsqs", "a squashfs, which --image takes as it is"),
    (0, b"BZh", "packed with bzip2: unpack it first"),
)


def open_tar(path: Path, title: str, resources: ExitStack, *, verified: bool = False) -> TarFile:
    """Open a tar, index its members, and check that it is not truncated.

    `title` names it in errors. `verified` means that it has matched its digest, and so is whole.
    """
    plain = _uncompressed(path, title, resources)
    if verified:  # Some tools write neither the last padding nor the end mark.
        if plain == path:
            sparse.copy(path, plain := resources.enter_context(cache.scratch()) / "tar")
        os.truncate(plain, plain.stat().st_size + 3 * tarfile.BLOCKSIZE)
    try:
        tar = resources.enter_context(TarFile(plain))
        while tar.next():
            if len(tar.members) > MAX_ENTRIES:  # type: ignore[attr-defined]
                raise BuildError(f"{title} has more than {MAX_ENTRIES:,} entries")
    except tarfile.TarError as error:
        if "end of data" in str(error):
            raise BuildError(f"{title} is truncated") from None
        raise BuildError(f"{title} is not a tar archive, or is truncated: {error}") from None
    except (RecursionError, ValueError, OverflowError, MemoryError) as error:
        # tarfile trusts the numbers in extended headers, and follows a chain of them by recursion.
        raise BuildError(f"{title} is damaged: {error!r}") from None
    # tarfile takes a cut or damaged header for the end of the archive.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise BuildError(f"{title} is truncated or damaged after {tar.offset} bytes")
    return tar


class Archive:
    """The entries of an open tar, and their source."""

    def __init__(self, tar: TarFile) -> None:
        self._tar = tar
        self._members = [m for m in tar if m.type in tarfile.SUPPORTED_TYPES]  # No volume label.
        self.entries = [_entry(info, number) for number, info in enumerate(self._members)]

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        info = self._members[entry.start]
        if info.sparse is not None:
            return _blocks(cast(IO[bytes], self._tar.extractfile(info)), entry.size)
        self._tar.fileobj.seek(info.offset_data)
        return _blocks(cast(IO[bytes], self._tar.fileobj), entry.size)


class _File:
    def __init__(self, path: str) -> None:
        self._path = path

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            yield from _blocks(file, entry.size)


def add_tar(tree: Tree, tar: TarFile) -> None:
    tree.add((archive := Archive(tar)).entries, archive)


def open_squashfs(disk: Path, resources: ExitStack) -> TarFile:
    with open(resources.enter_context(cache.scratch()) / "tar", "wb") as file:
        tools.run([programs.find("sqfs2tar"), disk.absolute()], stdout=file.fileno())
    return open_tar(Path(file.name), str(disk), resources)


def add_folder(tree: Tree, top: Path, at: str = "") -> None:
    """Add a folder's content. The caller's files become root's, since only root could chown."""
    describer = TarFile(fileobj=open(os.devnull, "wb"), mode="w")  # noqa: SIM115
    device = top.stat().st_dev
    with describer.fileobj:  # type: ignore[attr-defined]
        pending = [(os.fspath(top), at)]
        while pending:
            source, place = pending.pop()
            for name in sorted(os.listdir(source)):
                path, there = f"{source}/{name}", f"{place}/{name}"
                if stat.S_ISSOCK((status := os.lstat(path)).st_mode):
                    continue
                entry = _entry(info := _owned_by_root(describer.gettarinfo(path, there), path))
                if _is_sparse(path, info):
                    entry.holes = max(0, info.size - status.st_blocks * 512)
                tree.add([entry], _File(path))
                if info.isdir() and status.st_dev == device:
                    pending.append((path, there))
                elif info.isdir():
                    cache.log.warning("%s is another filesystem, and is left empty", path)


def _entry(info: TarInfo, start: int = 0) -> Entry:
    kind = stat.S_IFREG if info.isreg() else _KINDS.get(info.type, 0)
    mtime = int(max(0, min(_MAX_NUMBER, info.mtime)))
    mode = 0o777 if info.issym() else info.mode & 0o7777
    entry = Entry(clean(info.name), kind | mode, info.uid, info.gid, mtime)
    is_sound = 0 <= info.uid <= _MAX_NUMBER and 0 <= info.gid <= _MAX_NUMBER
    if kind == stat.S_IFREG:
        entry.size, entry.start = info.size, start
        if (extents := cast(list[tuple[int, int]] | None, info.sparse)) is not None:
            entry.holes = info.size - sum(length for _, length in extents)
    elif kind in (stat.S_IFCHR, stat.S_IFBLK):
        is_sound &= 0 <= info.devmajor < 1 << 12 and 0 <= info.devminor < 1 << 20
        entry.size = os.makedev(info.devmajor, info.devminor) if is_sound else 0
    elif kind in (stat.S_IFLNK, 0):
        entry.link = os.fsencode(info.linkname)
    if info.pax_headers:
        entry.xattrs = tuple(
            (os.fsencode(name.removeprefix(XATTR)), os.fsencode(value))
            for name, value in sorted(info.pax_headers.items())
            if name.startswith(_KEPT_XATTRS)
        )
        is_sound &= all(len(name) < 256 and len(value) <= 1 << 16 for name, value in entry.xattrs)
    if not is_sound or len(entry.link) > 4095:
        raise BuildError(
            f"the entry {info.name[:80]!r} has an owner, a device number, a target or an attribute "
            "that no file can have"
        )
    return entry


def _blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    for at in range(0, size, BLOCK):
        yield file.read(min(BLOCK, size - at))


def _is_sparse(path: str, info: TarInfo) -> bool:
    """Look for a real hole: a low block count may only mean that the filesystem compresses."""
    if info.size < _LEAST_SPARSE:
        return False
    with open(path, "rb", buffering=0) as file:
        return file.seek(0, os.SEEK_HOLE) < info.size


def _owned_by_root(info: TarInfo, path: str) -> TarInfo:
    info.uid = 0 if info.uid == os.getuid() else info.uid
    info.gid = 0 if info.gid == os.getgid() else info.gid
    with suppress(OSError):  # Not every filesystem has extended attributes.
        info.pax_headers = {
            XATTR + name: os.getxattr(path, name).decode(errors="surrogateescape")
            for name in os.listxattr(path, follow_symlinks=False)
        }
    return info


def _uncompressed(path: Path, title: str, resources: ExitStack) -> Path:
    if path.is_char_device():  # Such as /dev/zero, which would fill the disk. A pipe is fine.
        raise BuildError(f"{title} is a character device, and not an archive")
    with open(path, "rb") as file:
        if path.is_file() and os.pread(file.fileno(), 5, 257) == b"ustar":
            return path
        for offset, magic, kind in _NOT_TARS if path.is_file() else ():
            if os.pread(file.fileno(), len(magic), offset) == magic:
                raise BuildError(f"{title} is {kind}")
        plain = resources.enter_context(cache.scratch()) / "tar"
        try:
            with (
                open(plain, "wb") as out,
                Progress(f"unpacking {title}", path.stat().st_size) as progress,
            ):
                compression.unpack(file, out, progress.advance)
        except BuildError as error:
            if not shutil.disk_usage(plain).free:
                raise
            raise BuildError(f"{title} is truncated or damaged: {error}") from None
    return plain
