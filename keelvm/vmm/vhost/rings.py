"""Split virtqueues, with every guest-chosen number checked.

A ring's tables are copied once for all the buffers that wait: each access may be a system call.
"""

import os
import struct

from .memory import DeviceError, Memory

_DESCRIPTOR = struct.Struct("<QIHH")
_USED = struct.Struct("<II")
_NEXT, _WRITE = 1, 2
_INDEX, _ENTRIES = 2, 4  # Where those are in the used and in the available ring.

Buffer = tuple[int, int]  # Its position and its size.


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

    def start(self) -> None:
        if not self.size or self.size & (self.size - 1) or self.size > 32768:
            raise DeviceError(f"a ring cannot have {self.size} entries")
        descriptors, used, available = self.addresses
        self._descriptors_at = self._memory.at_qemu(descriptors, 16 * self.size)
        self._used_at = self._memory.at_qemu(used, _ENTRIES + 8 * self.size)
        self._available_at = self._memory.at_qemu(available, _ENTRIES + 2 * self.size)
        self._access = self._memory.access
        self._used = bytearray(self._access.read(self._used_at + _ENTRIES, 8 * self.size))
        self._offered = self.position
        self._chain: list[Buffer] | None = None
        self.running = True

    def peek(self) -> list[Buffer] | None:
        """The next chain's buffers. It stays the next until `mark_used`."""
        if self._chain or (self._offered == self.position and not self._copy_tables()):
            return self._chain
        index = self._head = self._heads[self.position % self.size]
        buffers: list[Buffer] = []
        while index < self.size and len(buffers) < self.size:
            address, length, flags, index = _DESCRIPTOR.unpack_from(self._descriptors, 16 * index)
            if flags & ~_NEXT != self._direction:
                raise DeviceError(f"a descriptor has the flags {flags:#x}")
            buffers.append((self._memory.at_guest(address, length), length))
            if not flags & _NEXT:
                self._chain = buffers
                return buffers
        raise DeviceError("a chain of descriptors loops, or leaves its table")

    def read(self, start: int, size: int) -> list[bytes]:
        """`size` bytes of the next chain from `start`, in pieces."""
        pieces = []
        for at, length in self._chain or ():
            if size and start < length:
                pieces.append(self._access.read(at + start, min(size, length - start)))
                size -= len(pieces[-1])
            start = max(0, start - length)
        if size:
            raise DeviceError("a packet is longer than its buffers")
        return pieces

    def write(self, data: bytes) -> None:
        """Into the next chain, which has room for it."""
        for at, length in self._chain or ():
            if data:
                self._access.write(at, data[:length])
                data = data[length:]

    def mark_used(self, written: int) -> None:
        _USED.pack_into(self._used, 8 * (self.position % self.size), self._head, written)
        self.position = (self.position + 1) & 0xFFFF
        self._chain, self._needs_notify = None, True

    def notify_guest(self) -> None:
        """Publish the buffers that were marked as used, and interrupt the guest."""
        if self._needs_notify:
            self._needs_notify = False
            self._access.write(self._used_at + _ENTRIES, self._used)
            self._access.write_index(self._used_at + _INDEX, self.position)
            # Always: to honour the guest's "no interrupt" flag safely takes a full fence.
            if self.call_fd >= 0:
                os.eventfd_write(self.call_fd, 1)

    def _copy_tables(self) -> bool:
        """Returns False if the guest offers nothing."""
        offered = self._access.read_index(self._available_at + _INDEX)
        if (waiting := (offered - self.position) & 0xFFFF) > self.size:
            raise DeviceError(f"{waiting} buffers are offered on a ring of {self.size}")
        if waiting:
            heads = self._access.read(self._available_at + _ENTRIES, 2 * self.size)
            self._offered, self._heads = offered, memoryview(heads).cast("H")
            self._descriptors = self._access.read(self._descriptors_at, 16 * self.size)
        return bool(waiting)
