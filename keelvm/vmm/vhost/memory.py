"""A guest's memory as the device reaches it, with every guest-chosen address checked."""

import errno
import mmap
import os
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

_SPAN = 1 << 50


class DeviceError(Exception):
    """The guest's driver, or QEMU, broke the device's rules."""


class Mapped:
    """RAM that QEMU and the device both map, from those files. See `position` for where is what."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._files = [memoryview(mmap.mmap(fd, 0)) for fd in fds]
        # Cast, so that each index is read and written whole: the guest runs meanwhile.
        self._indexes = [file.cast("H") for file in self._files]
        self._held = threading.Lock()
        self._held.acquire()

    @staticmethod
    def position(file: int, offset: int) -> int:
        return file * _SPAN + offset

    def read(self, at: int, size: int) -> bytes:
        file, offset = divmod(at, _SPAN)
        return bytes(self._files[file][offset : offset + size])

    def write(self, at: int, data: bytes | bytearray) -> None:
        file, offset = divmod(at, _SPAN)
        self._files[file][offset : offset + len(data)] = data

    def read_index(self, at: int) -> int:
        """What is read afterwards is at least as new."""
        index = self._indexes[at // _SPAN][at % _SPAN >> 1]
        self._fence()
        return index

    def write_index(self, at: int, index: int) -> None:
        """The guest sees all earlier writes before this one."""
        self._fence()
        self._indexes[at // _SPAN][at % _SPAN >> 1] = index

    def _fence(self) -> None:
        """Arm's CPUs reorder reads and writes, but not across a release and the next acquire."""
        self._held.release()
        self._held.acquire()


class Traced:
    """As `Mapped`, for one file whose changed pages only QEMU has. `fd` is its /proc/PID/mem."""

    def __init__(self, fd: int, address: int) -> None:
        self._fd = fd
        self.address = address

    def read(self, at: int, size: int) -> bytes:
        if len(data := os.pread(self._fd, size, self.address + at)) < size:
            raise ChildProcessError(errno.ESRCH, "QEMU has ended")
        return data

    def write(self, at: int, data: bytes | bytearray) -> None:
        os.pwrite(self._fd, data, self.address + at)

    def read_index(self, at: int) -> int:
        """The kernel may copy two bytes one by one, but copies four as a whole."""
        return int.from_bytes(self.read(at - 2, 4)[2:], "little")

    def write_index(self, at: int, index: int) -> None:
        """With the flags before it, which this device leaves at 0."""
        self.write(at - 2, (index << 16).to_bytes(4, "little"))


class Region(NamedTuple):
    guest_address: int
    size: int
    qemu_address: int
    position: int


class Memory:
    access: Mapped | Traced

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def describe(self, table: bytes, fds: Sequence[int], traced: Traced | None) -> None:
        """Take QEMU's table of regions, which has one for each of those files."""
        self.access = traced or Mapped(fds)
        rows = zip(range(len(fds)), struct.iter_unpack("<4Q", table), strict=False)
        self.regions = [
            Region(guest, size, qemu, offset if traced else Mapped.position(file, offset))
            for file, (guest, size, qemu, offset) in rows
        ]

    def at_guest(self, address: int, size: int) -> int:
        """The position of that buffer."""
        for start, length, _, position in self.regions:
            if 0 <= address - start <= length - size:
                return position + address - start
        raise DeviceError(f"a buffer at {address:#x} of {size} bytes is outside guest memory")

    def at_qemu(self, address: int, size: int) -> int:
        for guest_start, length, start, _ in self.regions:
            if 0 <= address - start < length:
                return self.at_guest(guest_start + address - start, size)
        raise DeviceError(f"a ring at {address:#x} is outside guest memory")
