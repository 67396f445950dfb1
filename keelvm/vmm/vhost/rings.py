"""Guest memory and split virtqueues, with every guest-chosen number checked."""

import mmap
import os
import struct
import threading
from typing import NamedTuple

_DESCRIPTOR = struct.Struct("<QIHH")
_USED = struct.Struct("<II")
_NEXT, _WRITE = 1, 2


class DeviceError(Exception):
    """The guest's driver, or QEMU, broke the device's rules."""


class Region(NamedTuple):
    guest_address: int
    qemu_address: int
    memory: memoryview


class Memory:
    def __init__(self) -> None:
        self.regions: list[Region] = []

    def add(self, guest_address: int, size: int, qemu_address: int, offset: int, fd: int) -> None:
        whole = memoryview(mmap.mmap(fd, offset + size))
        self.regions.append(Region(guest_address, qemu_address, whole[offset:]))

    def at_guest(self, address: int, size: int) -> memoryview:
        for start, _, memory in self.regions:
            if 0 <= (offset := address - start) <= len(memory) - size:
                return memory[offset : offset + size]
        raise DeviceError(f"a buffer at {address:#x} of {size} bytes is outside guest memory")

    def at_qemu(self, address: int, size: int) -> memoryview:
        for guest_start, start, memory in self.regions:
            if 0 <= address - start < len(memory):
                return self.at_guest(guest_start + address - start, size)
        raise DeviceError(f"a ring at {address:#x} is outside guest memory")


class Ring:
    def __init__(self, memory: Memory, *, device_writes: bool) -> None:
        self._memory = memory
        self._direction = _WRITE if device_writes else 0
        self.size = 0
        self.addresses = (0, 0, 0)  # Descriptors, used, available.
        self.position = 0  # Buffers are used in order, so one index serves both halves.
        self.call_fd = -1  # The eventfd that interrupts the guest.
        self.running = False
        self._needs_notify = False
        self._held = threading.Lock()
        self._held.acquire()

    def start(self) -> None:
        if not self.size or self.size & (self.size - 1) or self.size > 32768:
            raise DeviceError(f"a ring cannot have {self.size} entries")
        descriptors, used, available = self.addresses
        self._descriptors = self._memory.at_qemu(descriptors, 16 * self.size)
        self._used = self._memory.at_qemu(used, 4 + 8 * self.size)
        # Cast, so that each index is read and written whole: the guest runs meanwhile.
        self._used_head = self._used[:4].cast("H")
        self._available = self._memory.at_qemu(available, 4 + 2 * self.size).cast("H")
        self.running = True

    def peek(self) -> list[memoryview] | None:
        """The next chain's buffers. It stays the next until `mark_used`."""
        waiting = (self._available[1] - self.position) & 0xFFFF
        if not waiting:
            return None
        if waiting > self.size:
            raise DeviceError(f"{waiting} buffers are offered on a ring of {self.size}")
        self._fence()  # What the guest offers is read only after its count of that.
        index = self._head = self._available[2 + self.position % self.size]
        buffers: list[memoryview] = []
        while index < self.size and len(buffers) < self.size:
            address, length, flags, index = _DESCRIPTOR.unpack_from(self._descriptors, 16 * index)
            if flags & ~_NEXT != self._direction:
                raise DeviceError(f"a descriptor has the flags {flags:#x}")
            buffers.append(self._memory.at_guest(address, length))
            if not flags & _NEXT:
                return buffers
        raise DeviceError("a chain of descriptors loops, or leaves its table")

    def mark_used(self, written: int) -> None:
        _USED.pack_into(self._used, 4 + 8 * (self.position % self.size), self._head, written)
        self.position = (self.position + 1) & 0xFFFF
        self._needs_notify = True

    def notify_guest(self) -> None:
        """Publish the buffers that were marked as used, and interrupt the guest."""
        if self._needs_notify:
            self._needs_notify = False
            self._fence()  # The guest is to see the buffers before their count.
            self._used_head[1] = self.position
            # Always: to honour the guest's "no interrupt" flag safely takes a full fence.
            if self.call_fd >= 0:
                os.eventfd_write(self.call_fd, 1)

    def _fence(self) -> None:
        """Arm's CPUs reorder reads and writes, but not across a release and the next acquire."""
        self._held.release()
        self._held.acquire()


def scatter(buffers: list[memoryview], *parts: bytes | memoryview) -> None:
    data, start = b"".join(parts), 0
    for buffer in buffers:
        piece = data[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        start += len(piece)


def slice_buffers(buffers: list[memoryview], start: int, size: int) -> list[memoryview]:
    """Views of `size` bytes from `start`, across the buffers."""
    views = []
    for buffer in buffers:
        if size and start < len(buffer):
            views.append(buffer[start : start + size])
            size -= len(views[-1])
        start = max(0, start - len(buffer))
    if size:
        raise DeviceError("a packet is longer than its buffers")
    return views
