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

# Classic BPF, on an IPv4 packet. Each row is an operation, two jumps and a constant.
_HEADER_SIZE, _LOAD_BYTE, _LOAD_SHORT, _IF_EQUAL, _KEEP = 0xB1, 0x50, 0x48, 0x15, 0x06
_UNANSWERED_QUERY = [
    (_HEADER_SIZE, 0, 0, 0),
    (_LOAD_SHORT, 0, 0, 0),
    (_IF_EQUAL, 0, 3, 0x0303),  # ICMP's "port unreachable", which quotes the datagram.
    (_LOAD_SHORT, 0, 0, 8 + 20 + 2),
    (_IF_EQUAL, 0, 1, 53),
    (_KEEP, 0, 0, 1024),
    (_KEEP, 0, 0, 0),
]
_SYN = [
    (_HEADER_SIZE, 0, 0, 0),
    (_LOAD_BYTE, 0, 0, 13),
    (0x54, 0, 0, 0x12),  # Of the flags, just SYN and ACK.
    (_IF_EQUAL, 0, 1, 0x02),
    (_KEEP, 0, 0, 64),
    (_KEEP, 0, 0, 0),
]

Reader = Callable[[str, bytes], Refusal | None]  # Given a packet's destination and its payload.


class Refusals:
    def __init__(self) -> None:
        self._sockets: dict[int, tuple[socket.socket, Reader]] = {}
        self._ready = select.epoll()
        self._wait_lock = trio.Lock()
        self._kept: list[Refusal] = []
        self._offset = 0  # Of the first that is kept.
        self._recent: set[Refusal] = set()
        self._recent_until = 0.0

    def watch_queries(self, is_allowed: Callable[[str], bool]) -> None:
        """Those for an address, sent to a port 53 on which nothing listens."""

        def read(_: str, icmp: bytes) -> Refusal | None:
            asked = resolver.parse(icmp[8 + 20 + 8 :])
            if asked and asked.kind in (resolver.A, resolver.AAAA) and not is_allowed(asked.name):
                return Refusal(asked.name)
            return None

        self._watch(socket.IPPROTO_ICMP, _UNANSWERED_QUERY, read)

    def watch_connections(
        self, name_at: Callable[[str], str | None], is_open: Callable[[int], bool]
    ) -> None:
        """Those into this thread's network namespace."""

        def read(address: str, tcp: bytes) -> Refusal | None:
            port = int.from_bytes(tcp[2:4])
            return None if is_open(port) else Refusal(name_at(address), port)

        self._watch(socket.IPPROTO_TCP, _SYN, read)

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

    def _watch(self, protocol: int, program: list[tuple[int, int, int, int]], read: Reader) -> None:
        sock = socket.socket(socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        syscalls.attach_filter(sock.fileno(), program)
        self._sockets[sock.fileno()] = sock, read
        self._ready.register(sock, select.EPOLLIN)

    def _read(self) -> None:
        if time.monotonic() > self._recent_until or len(self._recent) >= MAX_REFUSALS:
            self._recent, self._recent_until = set(), time.monotonic() + _REPEAT_SECONDS
        for sock, read in self._sockets.values():
            with suppress(OSError):  # It has no more.
                for _ in range(_MOST_PACKETS):
                    packet = sock.recv(1024)
                    found = read(socket.inet_ntoa(packet[16:20]), packet[(packet[0] & 15) * 4 :])
                    if found and found not in self._recent and len(self._kept) < MAX_REFUSALS:
                        self._recent.add(found)
                        self._kept.append(found)
