"""Copying large files that are mostly holes."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress

_FICLONE = 0x40049409
_PAGE = bytes(4096)
_PIECE = 1 << 20

File = str | os.PathLike[str]


def copy(source: File, target: File, *, dig: bool = False) -> None:
    """A reflink where the filesystem has them. Holes stay, and with `dig` zeros become holes."""
    with open(source, "rb", buffering=0) as reader, open(target, "wb", buffering=0) as writer:
        try:
            if dig or not reflink(reader.fileno(), writer.fileno()):
                _copy(reader.fileno(), writer.fileno(), dig=dig)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(target)) from None


def _copy(old: int, new: int, *, dig: bool) -> None:
    os.ftruncate(new, os.fstat(old).st_size)
    for start, end in _extents(old):
        for first, last in _without_zeros(old, start, end) if dig else [(start, end)]:
            at = os.lseek(new, first, os.SEEK_SET)
            while at < last:
                if not (sent := os.sendfile(new, old, at, last - at)):
                    raise OSError(errno.EIO, "its source shrank while it was copied")
                at += sent


def reflink(source: int, target: int) -> bool:
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return True
    return False


def _extents(fd: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole follows.
                return
            raise
        yield start, (end := os.lseek(fd, start, os.SEEK_HOLE))


def _without_zeros(fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    for offset in range(start, end, _PIECE):
        piece = os.pread(fd, min(_PIECE, end - offset), offset)
        for at in range(0, len(piece), len(_PAGE)):
            if piece.startswith(_PAGE, at):
                if start < offset + at:
                    yield start, offset + at
                start = offset + at + len(_PAGE)
    yield start, end
