"""One vsock stream, joined to one Unix socket. It never blocks, and honours credit both ways."""

import re
import select
import socket
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

BUFFER = 1 << 20  # The credit that we give the guest.
_MASK = 0xFFFFFFFF
_NO_RECEIVE, _NO_SEND = 1, 2
_MAX_LINE = 32


class Op(IntEnum):
    REQUEST = 1
    RESPONSE = 2
    RESET = 3
    SHUTDOWN = 4
    DATA = 5
    CREDIT_UPDATE = 6
    CREDIT_REQUEST = 7


class Packet(NamedTuple):
    op: int
    flags: int = 0
    data: bytes | memoryview = b""


class Stream:
    def __init__(self, sock: socket.socket, host_port: int) -> None:
        self.socket = sock
        self.host_port = host_port
        self.guest_port: int | None = None
        self.forwarded = 0  # Of the guest's bytes, how many the host has taken.
        self.registered = 0  # The events that epoll is waiting for.
        self._line = b""
        self._established = False
        self._control: Packet | None = None
        self._to_guest = memoryview(b"")
        self._to_host = bytearray()
        self._sent = 0
        self._guest_buffer = 0
        self._guest_forwarded = 0
        self._reported = 0
        self._credit_asked = False
        self._guest_shutdown = 0
        self.guest_done = False  # No more packets go to the guest, or come from it.
        self.host_done = False

    @property
    def finished(self) -> bool:
        return self.guest_done and (self.host_done or not self._to_host)

    def wanted_events(self) -> int:
        """The epoll events that would let this stream make progress."""
        if self.host_done:
            return 0
        reading = self.guest_port is None or (self._credit() and not self._to_guest)
        reading = reading and not self.guest_done and not self._guest_shutdown & _NO_RECEIVE
        return (select.EPOLLIN if reading else 0) | (select.EPOLLOUT if self._to_host else 0)

    def on_host_ready(self) -> None:
        try:
            if self._to_host:
                del self._to_host[: self._forward([memoryview(self._to_host)])]
                self._forward_shutdown()
            if self.wanted_events() & select.EPOLLIN:
                self._read_host()
        except BlockingIOError:
            pass
        except OSError:
            self._end(Packet(Op.RESET))

    def on_packet(
        self, op: int, flags: int, buffer: int, forwarded: int, data: Sequence[bytes | memoryview]
    ) -> None:
        self._guest_buffer, self._guest_forwarded = buffer, forwarded
        try:
            if op == Op.RESET:
                self.guest_done = True
            elif op == Op.RESPONSE and not self._established:
                self._established = True
                self.socket.sendall(b"OK %d\n" % self.host_port)
            elif not self._established:
                self._end(Packet(Op.RESET))
            elif op == Op.DATA:
                self._receive_data(data)
            elif op == Op.SHUTDOWN:
                self._guest_shutdown |= flags & (_NO_RECEIVE | _NO_SEND)
                if self._guest_shutdown == _NO_RECEIVE | _NO_SEND:
                    self._to_guest, self._control = memoryview(b""), Packet(Op.RESET)
                self._forward_shutdown()
            elif op == Op.CREDIT_REQUEST:
                self._credit_asked = True
            elif op != Op.CREDIT_UPDATE:
                self._end(Packet(Op.RESET))
        except OSError:
            self._end(Packet(Op.RESET))

    def has_packet(self) -> bool:
        if self.guest_done:
            return False
        unreported = (self.forwarded - self._reported) & _MASK
        credit_update_due = self._credit_asked or unreported > min(BUFFER, self._guest_buffer) // 2
        return bool(self._control or (self._to_guest and self._credit()) or credit_update_due)

    def next_packet(self, room: int) -> Packet:
        """Call only when `has_packet`. Every packet also reports `forwarded`."""
        self._reported, self._credit_asked = self.forwarded, False
        if packet := self._control:
            self._control = None
            self.guest_done = packet.op != Op.REQUEST
            return packet
        data = self._to_guest[: min(room, self._credit())]
        self._to_guest = self._to_guest[len(data) :]
        self._sent = (self._sent + len(data)) & _MASK
        return Packet(Op.DATA, 0, data) if data else Packet(Op.CREDIT_UPDATE)

    def _credit(self) -> int:
        """How many more bytes the guest has room for."""
        return max(0, self._guest_buffer - ((self._sent - self._guest_forwarded) & _MASK))

    def _read_host(self) -> None:
        if self.guest_port is None:
            self._read_connect_line()
        elif data := self.socket.recv(min(self._credit(), BUFFER)):
            self._to_guest = memoryview(data)
        else:  # As with Firecracker, there is no half-close from the host.
            self._end(Packet(Op.SHUTDOWN, _NO_RECEIVE | _NO_SEND))

    def _read_connect_line(self) -> None:
        # What follows the line is payload, which has to wait for the guest's credit.
        waiting = self.socket.recv(_MAX_LINE, socket.MSG_PEEK)
        self._line += self.socket.recv(waiting.find(b"\n") + 1 or _MAX_LINE)
        match = re.fullmatch(rb"CONNECT (\d{1,9})\r?\n", self._line, re.IGNORECASE)
        if match:
            self.guest_port, self._control = int(match[1]), Packet(Op.REQUEST)
        elif not waiting or b"\n" in self._line or len(self._line) >= _MAX_LINE:
            self.host_done = self.guest_done = True

    def _receive_data(self, data: Sequence[bytes | memoryview]) -> None:
        size = sum(map(len, data))
        if len(self._to_host) + size > BUFFER or self._guest_shutdown & _NO_SEND:
            self._end(Packet(Op.RESET))  # It has overrun its credit.
        elif not self.host_done:
            sent = 0 if self._to_host else self._forward(data)
            if sent < size:
                self._to_host += b"".join(data)[sent:]

    def _forward(self, data: Sequence[bytes | memoryview]) -> int:
        try:
            count = self.socket.sendmsg(data, [], socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        self.forwarded = (self.forwarded + count) & _MASK
        return count

    def _forward_shutdown(self) -> None:
        if self._guest_shutdown & _NO_SEND and not self._to_host:
            self.socket.shutdown(socket.SHUT_WR)

    def _end(self, last: Packet) -> None:
        self.host_done = True
        self.guest_done |= self.guest_port is None
        self._control = last
