"""The device's loop, and its side of QEMU's vhost-user protocol."""

import array  # noqa: F401  (`recv_fds` imports it at first use, which takes a free descriptor.)
import os
import select
import socket
import struct
from enum import IntEnum

from .listener import Listener
from .memory import DeviceError, Memory, Traced
from .rings import Ring
from .switch import GUEST_CID, Switch

_HEADER = struct.Struct("<III")
_REPLY = 0x5
_FEATURES = 1 << 32 | 1 << 30  # VERSION_1 and PROTOCOL_FEATURES.
_PROTOCOL_FEATURES = 1 << 9  # CONFIG.


class Request(IntEnum):
    GET_FEATURES = 1
    SET_MEM_TABLE = 5
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    GET_PROTOCOL_FEATURES = 15
    GET_CONFIG = 24


class Device:
    def __init__(self, qemu: socket.socket, listener: socket.socket) -> None:
        self.traced: Traced | None = None  # Set before the guest runs, if its RAM is private.
        self._qemu = qemu
        self._memory = Memory()
        self._rings = [Ring(self._memory, device_writes=writes) for writes in (True, False)]
        self._kicks: dict[int, int] = {}  # By ring, the eventfd that the guest signals on.
        self._poll = select.epoll()
        self._listener = Listener(listener, self._poll)
        self._switch = Switch(self._poll, *self._rings)

    def serve(self) -> None:
        """Return when QEMU hangs up."""
        self._poll.register(self._qemu, select.EPOLLIN)
        busy = False
        try:
            while True:
                pause = self._listener.resume_if_due()
                for fd, _ in self._poll.poll(0 if busy else pause):
                    if fd == self._qemu.fileno():
                        if not self._serve_request():
                            return
                    elif fd == self._listener.socket.fileno():
                        if client := self._listener.accept():
                            self._switch.add(client)
                    else:
                        self._switch.on_host_ready(fd)
                busy = self._switch.process_rings()
        except ChildProcessError:
            return
        finally:
            self._close()

    def _close(self) -> None:
        self._switch.drop_all()
        for fd in [*self._kicks.values(), *(ring.call_fd for ring in self._rings)]:
            if fd >= 0:
                os.close(fd)
        for resource in (self._listener.socket, self._qemu, self._poll):
            resource.close()

    def _serve_request(self) -> bool:
        """Returns False if QEMU has hung up."""
        try:
            header, fds, _, _ = socket.recv_fds(self._qemu, _HEADER.size, 8)
        except ConnectionResetError:
            return False
        if not header:
            return False
        request, _, size = _HEADER.unpack(header)
        try:
            reply = self._handle(
                request, self._qemu.recv(size, socket.MSG_WAITALL) if size else b"", fds
            )
        finally:
            for fd in fds:
                os.close(fd)
        if reply is not None:
            self._qemu.sendall(_HEADER.pack(request, _REPLY, len(reply)) + reply)
        return True

    def _handle(self, request: int, body: bytes, fds: list[int]) -> bytes | None:
        """Returns the reply, if there is one. Requests that are not named here are ignored."""
        if request == Request.GET_FEATURES:
            return struct.pack("<Q", _FEATURES)
        if request == Request.GET_PROTOCOL_FEATURES:
            return struct.pack("<Q", _PROTOCOL_FEATURES)
        if request == Request.GET_CONFIG:
            return body[:12] + struct.pack("<Q", GUEST_CID)
        if request == Request.SET_MEM_TABLE:
            self._memory.describe(body[8:], fds, self.traced)
        elif Request.SET_VRING_NUM <= request <= Request.SET_VRING_CALL:
            return self._handle_ring(request, body, fds)
        return None

    def _handle_ring(self, request: int, body: bytes, fds: list[int]) -> bytes | None:
        index, number = body[0], struct.unpack_from("<I", body, 4)[0]
        if index >= len(self._rings):
            raise DeviceError(f"there is no ring {index}")
        ring = self._rings[index]
        if request == Request.SET_VRING_NUM:
            ring.size = number
        elif request == Request.SET_VRING_ADDR:
            ring.addresses = struct.unpack_from("<3Q", body, 8)
        elif request == Request.SET_VRING_BASE:
            ring.position = number & 0xFFFF
        elif request == Request.SET_VRING_CALL:
            if ring.call_fd >= 0:
                os.close(ring.call_fd)
            ring.call_fd = fds.pop() if fds else -1
            if ring.running and ring.call_fd >= 0:  # The old one may have had an interrupt.
                os.eventfd_write(ring.call_fd, 1)
        elif request == Request.SET_VRING_KICK:
            self._set_kick(index, fds.pop())
            ring.start()
        else:  # GET_VRING_BASE, which stops the ring.
            ring.running = False
            self._switch.drop_all()
            return struct.pack("<II", index, ring.position)
        return None

    def _set_kick(self, index: int, fd: int) -> None:
        if index in self._kicks:
            self._poll.unregister(self._kicks[index])
            os.close(self._kicks[index])
        self._kicks[index] = fd
        # Edge-triggered, an eventfd wakes us on each write and never needs to be read.
        self._poll.register(fd, select.EPOLLIN | select.EPOLLET)
