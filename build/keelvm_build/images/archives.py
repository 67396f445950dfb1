"""Filling a tree from tars, container layers and folders."""

import os
import shutil
import stat
import tarfile
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from tarfile import TarFile, TarInfo
from typing import IO, cast

from .. import cache, compression, programs
from ..host import sparse, tools
from ..host.progress import Progress
from ..host.tools import BuildError
from .tree import MAX_ENTRIES, XATTR, Node, Tree, check_path, components

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_PIECE = 1 << 20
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


def add_tar(tree: Tree, tar: TarFile) -> None:
    for info in tar:
        _add_member(tree, tar, info)


def add_squashfs(tree: Tree, disk: Path, resources: ExitStack) -> None:
    with open(resources.enter_context(cache.scratch()) / "tar", "wb") as file:
        tools.run([programs.find("sqfs2tar"), disk.absolute()], stdout=file.fileno())
    add_tar(tree, open_tar(Path(file.name), str(disk), resources))


def add_layer(tree: Tree, tar: TarFile) -> None:
    """Add a container layer. Whiteouts are applied first, as they hide only lower layers' files."""
    entries = []
    own = {"/".join(components(info.name)) for info in tar if info.isdir()}
    for info in tar:
        *parents, name = components(info.name) or [""]
        if not any(component.startswith(_WHITEOUT) for component in (*parents, name)):
            entries.append(info)
            continue
        check_path(info.name)  # The next step's time grows with the square of its length.
        # A symlink on the way is followed, unless this layer puts a folder in its place.
        replaced = (
            tree.find_link(path) for path in own.intersection(accumulate(parents, "{}/{}".format))
        )
        if not any(node and node.info.issym() for node in replaced):
            _white_out(tree.find("/".join(parents)), name)
    for info in entries:
        _add_member(tree, tar, info)


def _white_out(folder: Node | None, name: str) -> None:
    if folder and name == _OPAQUE:
        folder.children.clear()
    elif folder:
        folder.children.pop(name.removeprefix(_WHITEOUT), None)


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
                info = _owned_by_root(describer.gettarinfo(path, there), path)
                holes = max(0, info.size - status.st_blocks * 512) if _is_sparse(path, info) else 0
                _add(tree, info, Node(info, partial(_open, path), holes))
                if info.isdir() and status.st_dev == device:
                    pending.append((path, there))
                elif info.isdir():
                    cache.log.warning("%s is another filesystem, and is left empty", path)


def _is_sparse(path: str, info: TarInfo) -> bool:
    """Look for a real hole: a low block count may only mean that the filesystem compresses."""
    if info.size < _PIECE:
        return False
    with open(path, "rb", buffering=0) as file:
        return file.seek(0, os.SEEK_HOLE) < info.size


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


def _owned_by_root(info: TarInfo, path: str) -> TarInfo:
    info.uid = 0 if info.uid == os.getuid() else info.uid
    info.gid = 0 if info.gid == os.getgid() else info.gid
    with suppress(OSError):  # Not every filesystem has extended attributes.
        info.pax_headers = {
            XATTR + name: os.getxattr(path, name).decode(errors="surrogateescape")
            for name in os.listxattr(path, follow_symlinks=False)
        }
    return info


def _add_member(tree: Tree, tar: TarFile, info: TarInfo) -> None:
    if info.type in tarfile.SUPPORTED_TYPES:  # Skip others, such as a volume label.
        extents = cast(list[tuple[int, int]] | None, info.sparse)
        holes = 0 if extents is None else info.size - sum(length for _, length in extents)
        _add(tree, info, Node(info, lambda: cast(IO[bytes], tar.extractfile(info)), holes))


def _add(tree: Tree, info: TarInfo, node: Node) -> None:
    if info.islnk():
        target = tree.find_link(info.linkname)
        if not target or target.info.isdir():
            raise BuildError(f"{info.name!r} is a hard link to {info.linkname!r}, which is no file")
        node = target
    tree.add(info.name, node)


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
