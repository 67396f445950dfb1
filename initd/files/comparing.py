"""How the root differs from the image. Only the folders that the upper layer has are read."""

import errno
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from vsock_rpc.disk.pack import Pieces
from vsock_rpc.wire.errors import Unsupported, os_error

from ..threads import check_cancelled

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_PATH = 4096
_INODE_BITS = (1 << 32) - 1  # Those above say which layer a file is in.


class Layers(NamedTuple):
    """Open folders of one path. None where that layer has no such folder."""

    merged: int | None
    lower: int | None
    upper: int | None


# It yields pieces, and the steps for folders that are to be compared next.
Step = Generator["bytes | Step", None, None]


def changes(root: Layers | None) -> Pieces:
    if not root:
        raise Unsupported("the guest's root is not laid over an image, so there is none to compare")
    stack = [_compare(b"", root, ".")]  # Not by recursion, since a tree may be deep.
    try:
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop()
            elif isinstance(item, bytes):
                yield item
            else:
                stack.append(item)
    finally:
        for step in stack:
            step.close()


def _compare(path: bytes, above: Layers, name: str) -> Step:
    """Each name is one step from an open folder, so a job's symlink leads nowhere."""
    check_cancelled()
    if len(path) > _MAX_PATH:
        raise os_error(errno.ENAMETOOLONG, "compare", path)
    with ExitStack() as opened:
        here = Layers(*(_enter(fd, name, opened) for fd in above))
        if here.merged is None:  # It has gone meanwhile.
            return
        if here.lower is not None and _rights(here.merged) != _rights(here.lower):
            yield b"C%s\0" % (path or b"/")
        now, before, written = (dict(_entries(fd)) for fd in here)
        for child in sorted(now.keys() | before.keys()):
            new, old, inner = (
                now.get(child),
                before.get(child),
                b"%s/%s" % (path, os.fsencode(child)),
            )
            # Another inode is one of the image's, in a folder that was moved here.
            if new == old and child not in written:
                continue
            if not (new and old and new[0] and old[0]):
                yield (b"D" if not new else b"C" if old else b"A") + inner + b"\0"
            if new and new[0]:
                yield _compare(inner, here, child)


def _enter(folder: int | None, name: str, opened: ExitStack) -> int | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if folder is not None:
            opened.callback(os.close, fd := os.open(name, _FOLDER, dir_fd=folder))
            return fd
    return None


def _entries(folder: int | None) -> Iterator[tuple[str, tuple[bool, int]]]:
    """Each name, with whether it is a folder and with its inode."""
    if folder is not None:
        with os.scandir(folder) as items:
            for item in items:
                yield item.name, (item.is_dir(follow_symlinks=False), item.inode() & _INODE_BITS)


def _rights(fd: int) -> tuple[int, int, int]:
    status = os.fstat(fd)
    return status.st_mode, status.st_uid, status.st_gid
