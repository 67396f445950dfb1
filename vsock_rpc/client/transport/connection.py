"""One connection to a guest, as frames."""

import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from ...wire import frames
from ...wire.base import PORT, VERSION, Hello
from ...wire.errors import Failure, ProtocolError, Unsupported, from_failure
from ...wire.frames import Frame, FrameReader, Kind
from .address import Address
from .dialling import dial, new_socket
from .sockets import Disconnected

_MAX_HANDSHAKE = 32


class Connection:
    hello: Hello

    def __init__(
        self, address: Address, on_received: Callable[[], None], verify: Callable[[], object]
    ) -> None:
        self._socket = new_socket(address)
        self._address = address
        self._on_received = on_received
        self._verify = verify
        self._reader = FrameReader()
        self._unread: Frame | None = None
        self.has_hello = False
        self.evictable = False  # Whether a full pool may close it.
        self.last_used = anyio.current_time()

    @property
    def closed(self) -> bool:
        return self._socket.closed

    @property
    def mid_frame(self) -> bool:
        return not self._reader.at_boundary

    def close(self) -> None:
        """Whoever is waiting on the connection gets `Disconnected`."""
        self._socket.close()

    def abandon(self) -> None:
        """Close from any thread, which is safe only when no one is waiting."""
        self._socket.raw.close()

    def is_reusable(self) -> bool:
        """Whether an idle connection is still good. If it is readable, it has ended."""
        if self.closed or not self._reader.at_boundary:
            return False
        poll = select.poll()
        poll.register(self._socket.raw, select.POLLIN)
        return not poll.poll(0)

    async def open(self) -> None:
        try:
            await dial(self._socket, self._address, self._on_received)
        except Disconnected:
            self._verify()
            raise
        self._verify()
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
        self.has_hello = True

    async def send(self, *parts: bytes | memoryview) -> None:
        with _as_disconnected():
            await self._socket.send(*parts)
        self.last_used = anyio.current_time()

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
        with _as_disconnected():
            await self._socket.wait_readable()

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
        with _as_disconnected():
            data = await self._socket.receive()
        if not data:
            raise Disconnected("the connection was closed")
        self.last_used = anyio.current_time()
        self._on_received()
        return data


@contextmanager
def _as_disconnected() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Disconnected(error.strerror) from None
