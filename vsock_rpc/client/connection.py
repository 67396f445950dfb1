"""One connection to a guest, as frames."""

import errno
import os
import select
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from ..wire import frames
from ..wire.base import PORT, VERSION, Hello
from ..wire.errors import Failure, ProtocolError, Unsupported, from_failure
from ..wire.frames import Frame, FrameReader, Kind
from .address import Address

_RECEIVE_SIZE = 1 << 20
_MAX_HANDSHAKE = 32


class Cut(Exception):
    """The connection is dead. The guest may well not be."""


class NobodyThere(Cut):
    """Nothing listens at the address, so the VMM is gone or has yet to start."""


class Connection:
    hello: Hello

    def __init__(self, address: Address, on_heard: Callable[[], None]) -> None:
        family = socket.AF_VSOCK if address.scheme == "vsock" else socket.AF_UNIX
        self._socket = socket.socket(family)
        self._socket.setblocking(False)
        self._address = address
        self._on_heard = on_heard
        self._reader = FrameReader()
        self._unread: Frame | None = None
        self.greeted = False
        self.last_used = anyio.current_time()

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        """Whoever is waiting on the connection gets `Cut`."""
        if not self.closed:
            anyio.notify_closing(self._socket)
            self._socket.close()

    def abandon(self) -> None:
        """Close from any thread, which is safe only when no one is waiting."""
        self._socket.close()

    def is_quiet(self) -> bool:
        """Between calls, anything to read means that the connection has ended."""
        if self.closed or not self._reader.at_boundary:
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    async def open(self) -> None:
        await self._connect()
        if self._address.scheme == "firecracker":
            await self._handshake()
        kind, body = await self.receive()
        if kind is Kind.ERROR:
            raise from_failure(frames.decode(body, Failure))
        if kind is not Kind.HELLO:
            raise ProtocolError(f"{self._address} began with a {kind.name} frame")
        self.hello = frames.decode(body, Hello)
        if self.hello.version != VERSION:
            raise Unsupported(f"the guest speaks protocol {self.hello.version}, not {VERSION}")
        self.greeted = True

    async def send(self, *parts: bytes | memoryview) -> None:
        pending = list(parts)
        while pending:
            try:
                sent = self._socket.sendmsg(pending[:512], [], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await self._wait(anyio.wait_writable)
                continue
            except OSError as error:
                raise Cut(error.strerror) from None
            self.last_used = anyio.current_time()
            frames.consume(pending, sent)

    async def receive(self) -> Frame:
        while (frame := self.receive_nowait()) is None:
            self._reader.feed(await self._receive_bytes())
        return frame

    def receive_nowait(self) -> Frame | None:
        frame, self._unread = self._unread, None
        return frame or self._reader.next()

    def unread(self, frame: Frame) -> None:
        self._unread = frame

    async def wait_readable(self) -> None:
        await self._wait(anyio.wait_readable)

    async def _connect(self) -> None:
        try:
            with self._address.endpoint() as endpoint:
                code = self._socket.connect_ex(endpoint)
        except FileNotFoundError:
            code = errno.ENOENT
        if code == errno.EINPROGRESS:
            await self._wait(anyio.wait_writable)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code in (errno.EACCES, errno.EPERM, errno.ENOTDIR):  # Waiting would not help.
            raise OSError(code, os.strerror(code), self._address.target)
        if code:
            gone = code in (errno.ENOENT, errno.ECONNREFUSED, errno.ENODEV)
            raise (NobodyThere if gone else Cut)(os.strerror(code))

    async def _handshake(self) -> None:
        await self.send(b"CONNECT %d\n" % PORT)
        data = b""
        while b"\n" not in data and len(data) < _MAX_HANDSHAKE:
            data += await self._receive_bytes()
        line, _, rest = data.partition(b"\n")
        if not line.startswith(b"OK ") or len(line) >= _MAX_HANDSHAKE:
            raise ProtocolError(f"{self._address} answered CONNECT with {line[:32]!r}")
        self._reader.feed(rest)

    async def _receive_bytes(self) -> bytes:
        while True:
            await self.wait_readable()
            try:
                with suppress(BlockingIOError):
                    data = self._socket.recv(_RECEIVE_SIZE)
                    break
            except OSError as error:
                raise Cut(error.strerror) from None
        if not data:
            raise Cut("the connection was closed")
        self.last_used = anyio.current_time()
        self._on_heard()
        return data

    async def _wait(self, ready: Callable[[socket.socket], Awaitable[None]]) -> None:
        if not self.closed:
            with suppress(anyio.ClosedResourceError):
                await ready(self._socket)
        if self.closed:
            raise Cut("the connection was closed")
