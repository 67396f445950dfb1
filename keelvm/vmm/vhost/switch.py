"""Moving packets between the guest's two rings and the host's streams."""

import select
import socket
import struct
from collections import deque
from contextlib import suppress
from itertools import count

from .memory import DeviceError
from .rings import Buffer, Ring
from .streams import BUFFER, Op, Packet, Stream

HOST_CID = 2
GUEST_CID = 3
MAX_STREAMS = 1023  # As Firecracker has it.

HEADER = struct.Struct("<QQIIIHHIII")
_STREAM = 1
_FIRST_PORT = 1 << 30
_MAX_RESETS = 1024
_PACKETS_PER_ROUND = 16


class Switch:
    def __init__(self, poll: select.epoll, rx: Ring, tx: Ring) -> None:
        self._poll = poll
        self._rx = rx
        self._tx = tx
        self._ports = count()
        self._by_port: dict[int, Stream] = {}
        self._by_fd: dict[int, Stream] = {}
        self._sending: dict[Stream, None] = {}  # Those with a packet to send, round robin.
        # For packets that belong to no stream. A guest that floods us loses the oldest.
        self._resets: deque[tuple[int, int]] = deque(maxlen=_MAX_RESETS)

    @property
    def running(self) -> bool:
        return self._rx.running and self._tx.running

    def add(self, sock: socket.socket) -> None:
        if not self.running or len(self._by_fd) >= MAX_STREAMS:
            sock.close()
            return
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER)
        while (port := _FIRST_PORT + next(self._ports) % _FIRST_PORT) in self._by_port:
            pass
        self._by_port[port] = self._by_fd[sock.fileno()] = stream = Stream(sock, port)
        self._update(stream)

    def on_host_ready(self, fd: int) -> None:
        if stream := self._by_fd.get(fd):
            stream.on_host_ready()
            self._update(stream)

    def drop_all(self) -> None:
        for stream in list(self._by_fd.values()):
            self._remove(stream)

    def process_rings(self) -> bool:
        """Move packets both ways. Returns whether more from the guest may be waiting."""
        if not self.running:
            return False
        # Bounded, or a guest that keeps refilling the ring would starve the host's sockets.
        taken = 0
        while taken < self._tx.size and self._tx.peek():
            self._receive_from_guest()
            self._tx.mark_used(0)
            taken += 1
        self._tx.notify_guest()
        self._send_to_guest()
        self._rx.notify_guest()
        return taken == self._tx.size

    def _receive_from_guest(self) -> None:
        # Copied once, so that the guest cannot change a field after it has been checked.
        header = HEADER.unpack(b"".join(self._tx.read(0, HEADER.size)))
        _, to_cid, guest_port, host_port, length, kind, op, flags, buffer, forwarded = header
        stream = self._by_port.get(host_port)
        if to_cid != HOST_CID:
            return
        if stream and not stream.guest_done and (stream.guest_port, kind) == (guest_port, _STREAM):
            # One byte more than any credit is enough for the stream to be reset.
            data = self._tx.read(HEADER.size, min(length, BUFFER + 1))
            stream.on_packet(op, flags, buffer, forwarded, data)
            self._update(stream)
        elif op != Op.RESET:  # Also the answer to a guest that connects: only the host may.
            self._resets.append((host_port, guest_port))

    def _send_to_guest(self) -> None:
        while self._resets and self._rx.peek():
            self._write_packet(*self._resets.popleft(), Packet(Op.RESET), 0)
        while self._sending and self._rx.peek() is not None:
            stream = next(iter(self._sending))
            del self._sending[stream]
            for _ in range(_PACKETS_PER_ROUND):
                if not stream.has_packet() or (buffers := self._rx.peek()) is None:
                    break
                packet = stream.next_packet(_room(buffers))
                port = stream.guest_port or 0
                self._write_packet(stream.host_port, port, packet, stream.forwarded)
            self._update(stream)

    def _write_packet(self, port: int, guest_port: int, packet: Packet, forwarded: int) -> None:
        size = len(packet.data)
        fields = (port, guest_port, size, _STREAM, packet.op, packet.flags, BUFFER, forwarded)
        self._rx.write(HEADER.pack(HOST_CID, GUEST_CID, *fields) + packet.data)
        self._rx.mark_used(HEADER.size + size)

    def _update(self, stream: Stream) -> None:
        """Bring the send queue and epoll into line with the stream, after any change to it."""
        if stream.finished:
            self._remove(stream)
            return
        if stream.has_packet():
            self._sending.setdefault(stream)
        if stream.host_done:  # The host need not wait for the guest to take the last packet.
            with suppress(OSError):
                stream.socket.shutdown(socket.SHUT_RDWR)
        self._set_events(stream, stream.wanted_events())

    def _set_events(self, stream: Stream, events: int) -> None:
        # A socket with no events is unregistered, since epoll would still report its hang-up.
        if events != stream.registered:
            if not events:
                self._poll.unregister(stream.socket)
            elif stream.registered:
                self._poll.modify(stream.socket, events)
            else:
                self._poll.register(stream.socket, events)
            stream.registered = events

    def _remove(self, stream: Stream) -> None:
        self._set_events(stream, 0)
        self._sending.pop(stream, None)
        del self._by_port[stream.host_port], self._by_fd[stream.socket.fileno()]
        stream.socket.close()


def _room(buffers: list[Buffer]) -> int:
    room = sum(size for _, size in buffers) - HEADER.size
    if room <= 0:
        raise DeviceError("a receive buffer has no room beside its header")
    return room
