"""Noting what the guest's own kernel refuses, which the gateway never gets to see.

Raw sockets get copies of the packets that show it, and take no port. They are read only while the
host asks, and the kernel drops what they have no room for. A packet is there before its sender
learns of the refusal, so a call that comes after a job's end has all that the job was refused.
"""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import trio

from vsock_rpc.wire import tunnels as wire
from vsock_rpc.wire.tunnels import MAX_REFUSALS, Refusal

from ...linux import syscalls
from ...rpc.connection import Connection
from . import resolver

_REPEAT_SECONDS = 5.0  # One look-up is several queries.
_PAUSE = 0.1  # Between reads, so that a flood costs little.
_MOST_PACKETS = 512  # In one read. A socket holds fewer.
_PORT_UNREACHABLE, _SYN, _ACK = 0x0303, 0x02, 0x10

Reader = Callable[[str, bytes], Refusal | None]  # Given a packet's destination and its payload.


class Refusals:
    def __init__(self) -> None:
        self._sockets: list[tuple[socket.socket, Reader]] = []
        self._ready = select.epoll()
        self._wait_lock = trio.Lock()
        self._kept: list[Refusal] = []
        self._offset = 0  # Of the first that is kept.
        self._recent: set[Refusal] = set()
        self._recent_until = 0.0

    def watch_queries(self, is_allowed: Callable[[str], bool]) -> None:
        """Note the look-ups of addresses that go to a port 53 on which nothing listens."""

        def read(_: str, icmp: bytes) -> Refusal | None:
            udp = icmp[8 + 20 :]  # It quotes the datagram.
            asked = resolver.parse(udp[8:]) if int.from_bytes(udp[2:4]) == 53 else None
            if asked and asked[1][-4:] in (resolver.A, resolver.AAAA) and not is_allowed(asked[0]):
                return Refusal(asked[0])
            return None

        self._watch(socket.IPPROTO_ICMP, read, at=0, mask=0xFFFF, value=_PORT_UNREACHABLE)

    def watch_connections(self, names: dict[str, str], ports: Callable[[], set[int]]) -> None:
        """Note the connections into this thread's network namespace to any but the open `ports`."""

        def read(address: str, tcp: bytes) -> Refusal | None:
            port = int.from_bytes(tcp[2:4])
            return None if port in ports() else Refusal(names.get(address), port)

        self._watch(socket.IPPROTO_TCP, read, at=12, mask=_SYN | _ACK, value=_SYN)

    async def note_repeats_again(self) -> None:
        self._recent.clear()

    async def report(self, call: wire.Refusals, connection: Connection) -> wire.Refused:
        known = min(max(call.offset - self._offset, 0), len(self._kept))
        self._kept, self._offset = self._kept[known:], self._offset + known
        self._read()
        if call.wait and not self._kept:
            async with connection.cancel_on_disconnect(), self._wait_lock:
                while not self._kept:
                    await trio.sleep(_PAUSE)
                    await trio.lowlevel.wait_readable(self._ready)
                    self._read()
        return wire.Refused(self._kept[:], self._offset)

    def _watch(self, protocol: int, read: Reader, *, at: int, mask: int, value: int) -> None:
        """Get the packets whose payload has that 16-bit value."""
        sock = socket.socket(socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        # In BPF: skip the IP header, load, mask and compare. Then keep the packet, or drop it.
        compare = [(0xB1, 0, 0, 0), (0x48, 0, 0, at), (0x54, 0, 0, mask), (0x15, 0, 1, value)]
        syscalls.attach_filter(sock, [*compare, (0x06, 0, 0, 1024), (0x06, 0, 0, 0)])
        self._sockets.append((sock, read))
        self._ready.register(sock, select.EPOLLIN)

    def _read(self) -> None:
        if time.monotonic() > self._recent_until or len(self._recent) >= MAX_REFUSALS:
            self._recent, self._recent_until = set(), time.monotonic() + _REPEAT_SECONDS
        for sock, read in self._sockets:
            with suppress(OSError):  # It has no more.
                for _ in range(_MOST_PACKETS):
                    packet = sock.recv(1024)
                    found = read(socket.inet_ntoa(packet[16:20]), packet[(packet[0] & 15) * 4 :])
                    if found and found not in self._recent and len(self._kept) < MAX_REFUSALS:
                        self._recent.add(found)
                        self._kept.append(found)
