"""A guest's RAM under QEMU. It is a file of ours, so it can be saved without touching each page."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from keelvm_build.host import sparse

from .. import linux
from . import remapping
from .vhost.memory import Traced

NAME = "keelvm-ram"

_PAGE = 4096
_LEAST_HOLE, _MAX_HOLES = 16 << 20, 8
_PAGES_AT_ONCE = 1 << 18
# By the top byte of a page's entry in pagemap: whether it is present or swapped, and no file's.
_IS_OWN = bytes(bool(byte & 0xC0) and not byte & 0x20 for byte in range(256))


class Ram:
    """`saved` is a file to begin with. QEMU inherits `fds`, and maps the first."""

    def __init__(self, size: int, saved: Path | None) -> None:
        self._size = size
        self._fd = linux.memfd_create(NAME)
        os.ftruncate(self._fd, size)
        self._saved = os.open(saved, os.O_RDONLY) if saved else None
        self.fds = [self._fd] if self._saved is None else [self._fd, self._saved]
        self._pid = 0
        self.traced: Traced | None = None  # Set if it shares the saved file's pages.

    def load(self, pid: int, *, may_share: bool) -> None:
        """Once QEMU has mapped the RAM. Where the host forbids sharing, the file is copied."""
        assert self._saved is not None
        if may_share and not remapping.obstacle(self._saved):
            holes = _largest_holes(self._saved)
            with suppress(PermissionError):
                memory, address = remapping.open_memory(pid), _address_in(pid)
                remapping.map_privately(pid, address, self._size, self._saved, holes)
                self._pid, self.traced = pid, Traced(memory, address)
                return
        sparse.copy(linux.path_of(self._saved), linux.path_of(self._fd))

    def save(self, target: Path) -> None:
        sparse.write_spans(self._read, self._spans_with_data(), self._size, target)

    def used(self) -> int:
        """The bytes that may hold more than zeros."""
        return sum(end - start for start, end in self._spans_with_data())

    def _read(self, offset: int, size: int) -> bytes:
        return self.traced.read(offset, size) if self.traced else os.pread(self._fd, size, offset)

    def _spans_with_data(self) -> Iterator[tuple[int, int]]:
        if not self.traced or self._saved is None:
            return sparse.extents(self._fd)
        # Those that the guest has changed, and those that the saved file has.
        pages = bytearray()
        with open(f"/proc/{self._pid}/pagemap", "rb") as file:
            file.seek(self.traced.address // _PAGE * 8)
            while left := self._size // _PAGE - len(pages):
                if not (entries := file.read(8 * min(left, _PAGES_AT_ONCE))):
                    raise ChildProcessError(errno.ESRCH, "QEMU has ended")
                pages += entries[7::8].translate(_IS_OWN)
        for start, end in sparse.extents(self._saved):
            first, last = start // _PAGE, -(-end // _PAGE)
            pages[first:last] = b"\1" * (last - first)
        return ((run.start() * _PAGE, run.end() * _PAGE) for run in re.finditer(b"\1+", pages))


def _largest_holes(fd: int) -> list[tuple[int, int]]:
    """The largest holes before data. A file can have thousands of extents, so it is sampled."""
    holes, start = [], _LEAST_HOLE // 2
    with suppress(OSError):  # There is no more data.
        while True:
            end = os.lseek(fd, start, os.SEEK_DATA) // _PAGE * _PAGE
            holes += [(start, end)] * (end - start >= _LEAST_HOLE)
            start = end + _LEAST_HOLE // 2
    return sorted(holes, key=lambda hole: hole[0] - hole[1])[:_MAX_HOLES]


def _address_in(pid: int) -> int:
    with open(f"/proc/{pid}/maps", "rb") as lines:
        found = next(line for line in lines if f"/memfd:{NAME}".encode() in line)
    return int(found.partition(b"-")[0], 16)
