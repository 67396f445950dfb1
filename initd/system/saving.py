"""Choosing what is in a guest's memory when the host saves it. For PID 1 only."""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain

from ..machine import meminfo

_WORTH_IT = 64 << 20  # Of page cache, or of free pages to clear. Programs start slower without it.
_PIECE = 16 << 20


@cache
def open_drop_caches() -> int:
    """The boot calls this first, since the seal makes the file read-only."""
    return os.open("/proc/sys/vm/drop_caches", os.O_WRONLY)


def shrink(untouched: int) -> None:
    """Drop the page cache, and fill the free pages that hold old data with zeros."""
    if sum(meminfo(b"Active(file):", b"Inactive(file):", b"SReclaimable:")) > _WORTH_IT:
        os.pwrite(open_drop_caches(), b"3", 0)
    # The kernel hands out the pages that were freed last before those that the host does not hold.
    [free] = meminfo(b"MemFree:")
    if free - untouched < _WORTH_IT // 2:
        return
    with ExitStack() as held, suppress(OSError):
        for _ in range(min(free - untouched + _PIECE, free - 2 * _PIECE) // _PIECE):
            piece = held.enter_context(mmap.mmap(-1, _PIECE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            piece.madvise(mmap.MADV_FREE)  # A job that needs memory meanwhile can have these pages.


def preload(starts: list[bytes]) -> None:
    """Read the files whose paths begin so, up to a third of the memory."""
    left = meminfo(b"MemTotal:")[0] // 3
    with open("/dev/null", "wb") as nowhere:
        for path in chain.from_iterable(map(_files, starts)):
            with suppress(OSError), open(path, "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) <= left:
                    left -= os.sendfile(nowhere.fileno(), file.fileno(), 0, size)


def _files(start: bytes) -> Iterator[bytes]:
    with suppress(OSError), os.scandir(os.path.dirname(start)) as items:
        for item in items:
            if item.path.startswith(start) and item.is_dir(follow_symlinks=False):
                yield from _files(item.path + b"/")
            elif item.path.startswith(start) and item.is_file(follow_symlinks=False):
                yield item.path
