"""One connection from the host, as frames."""

import select
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire.base import Offset
from vsock_rpc.wire.errors import ProtocolError
from vsock_rpc.wire.frames import Frame, FrameReader, Kind

from .. import threads
from ..tasks import helper_tasks

# A receive asks for no more than it is likely to get. A large buffer that is cut down to size
# afterwards leaves holes in the heap, and PID 1 would grow.
_SMALL_RECEIVE = 4 << 10
_LARGE_RECEIVE = 1 << 20  # The socket's whole buffer. A receive waits for half of that.
# A thread moves bulk data itself, which saves a trip through the loop for each piece.
# It waits only this long for the host, so that a slow one cannot tie the thread up.
_THREAD_TIMEOUT_MS = 50
SMALL_SEND = 16 << 10  # Less than this waits for the reply, since each packet has its cost.


class Disconnected(Exception):
    """Not an `OSError`, so that it is never mistaken for the failure of a call's own work."""


def stream_data(frame: Frame) -> bytes | None:
    """A piece of the host's stream, or None for its end."""
    kind, body = frame
    if kind not in (Kind.DATA, Kind.END):
        raise ProtocolError(f"{kind.name} frame inside a stream")
    return body if kind is Kind.DATA else None


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._reader = FrameReader()
        self._low_water = 1
        self.unsent: list[bytes | memoryview] = []  # It goes out first at the next send.
        self.on_close = ExitStack()
        self.on_traffic: Callable[[], None] | None = None

    def close(self) -> None:
        self.on_close.close()
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def cut(self) -> None:
        """Have the call on this connection get `Disconnected`, in whichever thread it is."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def check_alive(self) -> None:
        """Raise `Disconnected` if the host has hung up, even with input still unread."""
        if self._poll(select.POLLRDHUP, 0):
            raise Disconnected

    async def receive(self) -> Frame:
        while (frame := self.next_frame()) is None:
            # Always waiting first lets other connections run during a bulk transfer.
            await self.wait_readable()
            self.receive_some()
        return frame

    def receive_in_thread(self) -> Frame | None:
        """None if the host is slow. Then call `wait_readable`."""
        while (frame := self.next_frame()) is None and self._poll(select.POLLIN):
            self.receive_some()
        return frame

    async def wait_readable(self) -> None:
        await threads.to_loop()
        await trio.lowlevel.wait_readable(self._socket)

    async def send(self, *parts: bytes | memoryview) -> None:
        self.unsent += parts
        while not self._send_some():
            await threads.to_loop()
            await trio.lowlevel.wait_writable(self._socket)

    def send_in_thread(self, parts: list[bytes]) -> bool:
        """False if the host is slow. In any case, a `send` must follow."""
        self.unsent += parts
        while sum(map(len, self.unsent)) >= SMALL_SEND and not self._send_some():
            if not self._poll(select.POLLOUT):
                return False
        return True

    async def send_event(self, event: object) -> None:
        await self.send(frames.encode(Kind.EVENT, event))

    @asynccontextmanager
    async def cancel_on_disconnect(
        self, on_ack: Callable[[int], None] | None = None
    ) -> AsyncIterator[None]:
        """Keep reading while the body runs, and end it with `Disconnected` if the host goes."""

        async def read() -> None:
            while True:
                kind, body = await self.receive()
                if kind is not Kind.ACK:
                    raise ProtocolError(f"{kind.name} frame during a call")
                if on_ack:
                    on_ack(frames.decode(body, Offset).offset)

        await threads.to_loop()
        async with helper_tasks() as nursery:
            nursery.start_soon(read)
            yield

    def next_frame(self) -> Frame | None:
        """The next of those that have been received."""
        if (frame := self._reader.next()) is None:
            # Or vsock would wake us for each packet of 4 KiB.
            low_water = min(self._reader.promised, _LARGE_RECEIVE // 2) or 1
            if low_water != self._low_water:
                self._low_water = low_water
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
        return frame

    def receive_some(self) -> None:
        try:
            data = self._socket.recv(min(self._reader.promised + _SMALL_RECEIVE, _LARGE_RECEIVE))
        except BlockingIOError:
            return
        except OSError as error:
            raise Disconnected from error
        if not data:
            raise Disconnected
        self._reader.feed(data)
        if self.on_traffic:
            self.on_traffic()

    def _send_some(self) -> bool:
        """Send what the socket takes now. Returns whether that was all of `unsent`."""
        if self.on_traffic:
            self.on_traffic()
        try:
            while self.unsent:
                frames.consume(self.unsent, self._socket.sendmsg(self.unsent[:512]))
        except BlockingIOError:
            return False
        except OSError as error:
            raise Disconnected from error
        return True

    def _poll(self, events: int, milliseconds: int = _THREAD_TIMEOUT_MS) -> bool:
        poll = select.poll()
        poll.register(self._socket, events)
        return bool(poll.poll(milliseconds))
