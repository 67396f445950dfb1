"""Copying large files that are mostly holes."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

_FICLONE = 0x40049409
_PAGE = bytes(4096)
_PIECE = 1 << 20

File = str | os.PathLike[str]


def copy(source: File, target: File) -> None:
    """A reflink where the filesystem has them. Holes stay."""
    with open(source, "rb", buffering=0) as reader, open(target, "wb", buffering=0) as writer:
        if not reflink(reader.fileno(), writer.fileno()):
            with _naming(target):
                _copy(reader.fileno(), writer.fileno())


@contextmanager
def _naming(target: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(target)) from None


def _copy(old: int, new: int) -> None:
    os.ftruncate(new, os.fstat(old).st_size)
    for start, end in extents(old):
        at = os.lseek(new, start, os.SEEK_SET)
        while at < end:
            if not (sent := os.sendfile(new, old, at, end - at)):
                raise OSError(errno.EIO, "its source shrank while it was copied")
            at += sent


def write_spans(
    read: Callable[[int, int], bytes], spans: Iterable[tuple[int, int]], size: int, target: File
) -> None:
    """Write what `read(offset, size)` has in those spans. The rest, and zeros, are holes."""
    with _naming(target), open(target, "wb") as out:
        out.truncate(size)
        for start, end in spans:
            for offset in range(start, end, _PIECE):
                piece = read(offset, min(_PIECE, end - offset))
                for first, last in _without_zeros(piece):
                    out.seek(offset + first)
                    out.write(memoryview(piece)[first:last])


def reflink(source: int, target: int) -> bool:
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return True
    return False


def extents(fd: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole follows.
                return
            raise
        yield start, (end := os.lseek(fd, start, os.SEEK_HOLE))


def _without_zeros(piece: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    for at in range(0, len(piece), len(_PAGE)):
        if piece.startswith(_PAGE, at):
            if start < at:
                yield start, at
            start = at + len(_PAGE)
    if start < len(piece):
        yield start, len(piece)
