"""One connection from the host, as frames."""

import select
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire.base import Offset
from vsock_rpc.wire.errors import ProtocolError
from vsock_rpc.wire.frames import Frame, FrameReader, Kind

from .tasks import helpers

_RECEIVE_SIZE = 256 << 10


class Disconnected(Exception):
    """Not an `OSError`, so that it is never mistaken for the failure of a call's own work."""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._reader = FrameReader()
        self._low_water = 1
        self._mid_frame = False
        self.owners: set[str] = set()  # Those whose presence this connection proves.
        self.on_close = ExitStack()

    def close(self) -> None:
        self.on_close.close()
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()

    def check_alive(self) -> None:
        """For a call that is stuck with input unread, and so would not see the end of it."""
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        if poll.poll(0):
            raise Disconnected

    async def receive(self) -> Frame:
        while (frame := self._reader.next()) is None:
            self._wake_at(min(self._reader.promised, _RECEIVE_SIZE // 2) or 1)
            # Always waiting first gives other connections their turn during a bulk transfer.
            await trio.lowlevel.wait_readable(self._socket)
            try:
                data = self._socket.recv(_RECEIVE_SIZE)
            except BlockingIOError:
                continue
            except OSError as error:
                raise Disconnected from error
            if not data:
                raise Disconnected
            self._reader.feed(data)
        return frame

    def _wake_at(self, count: int) -> None:
        """Or vsock would wake us for each packet of 4 KiB."""
        if count != self._low_water:
            self._low_water = count
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    async def receive_data(self) -> bytes | None:
        """The next piece of the host's stream, or None at its end."""
        kind, body = await self.receive()
        if kind not in (Kind.DATA, Kind.END):
            raise ProtocolError(f"{kind.name} frame inside a stream")
        return body if kind is Kind.DATA else None

    async def send(self, *parts: bytes) -> None:
        if self._mid_frame:  # A send was cancelled, so anything more would be misread.
            raise Disconnected
        pending: list[bytes | memoryview] = list(parts)
        while pending:
            try:
                sent = self._socket.sendmsg(pending[:512])
            except BlockingIOError:
                self._mid_frame = True
                await trio.lowlevel.wait_writable(self._socket)
                self._mid_frame = False
                continue
            except OSError as error:
                raise Disconnected from error
            frames.consume(pending, sent)

    async def send_event(self, event: object) -> None:
        await self.send(frames.encode(Kind.EVENT, event))

    @asynccontextmanager
    async def watched(self, on_ack: Callable[[int], None] | None = None) -> AsyncIterator[None]:
        """Read on while the body waits, so that a lost host ends it with `Disconnected`."""

        async def read() -> None:
            while True:
                kind, body = await self.receive()
                if kind is not Kind.ACK:
                    raise ProtocolError(f"{kind.name} frame during a call")
                if on_ack:
                    on_ack(frames.decode(body, Offset).offset)

        async with helpers() as nursery:
            nursery.start_soon(read)
            yield
