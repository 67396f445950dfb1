"""One byte stream to or from a socket in the guest. It ends with its connection."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import anyio

from ...wire import frames
from ...wire.errors import Failure, InvalidArgument, ProtocolError, from_failure, os_error
from ...wire.frames import Kind
from ...wire.tunnels import Accept, Connect, Dialled
from ..arguments import Text
from ..transport.link import Link
from ..transport.retries import Exchange
from ..transport.sockets import Disconnected

MAX_PIECE = 1 << 20
_CLOSE_TIMEOUT = 1.0


class AsyncTunnel:
    """A byte stream to a socket in the guest, made by `open_tunnel`.

    One sender and one receiver may use it at the same time. It cannot be resumed: after a lost
    connection, calls raise `ConnectionResetError`. Leaving `async with` by an exception resets it.
    """

    def __init__(self, link: Link, exchange: Exchange[object], call: Connect | Accept) -> None:
        self._link = link
        self._exchange = exchange
        self._call = call
        self._connection = exchange.connection
        self._dialled = Dialled()  # It means something only for the gateway's listener.
        self._sent_eof = False
        self._got_eof = False
        self._unread = b""

    def __repr__(self) -> str:
        call = self._call
        if isinstance(call, Accept):
            peer = f"from listener {call.listener!r}"
        else:
            peer = f"to port {call.port}" if call.path is None else f"to {os.fsdecode(call.path)!r}"
        return f"<{type(self).__name__} {peer}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if exc_info[0]:
            self._exchange.close()  # A reset tells the peer that the data is incomplete.
        else:
            await self.aclose()

    async def send(self, data: bytes) -> None:
        """Send all of `data`. Cancelling this resets the tunnel.

        Raises `BrokenPipeError` after `send_eof`.
        """
        if self._sent_eof:
            raise os_error(errno.EPIPE, "send")
        for start in range(0, len(data), MAX_PIECE):
            piece = memoryview(data)[start : start + MAX_PIECE]
            await self._send(frames.header(Kind.DATA, len(piece)), piece)

    async def send_eof(self) -> None:
        """Close the sending side. The peer reads the end of the stream, and can still answer."""
        if not self._sent_eof:
            self._sent_eof = True
            await self._send(frames.END)

    async def receive(self, size: int = MAX_PIECE) -> bytes:
        """Return up to `size` bytes, or b"" once the peer has closed its side.

        Cancelling this loses nothing.
        """
        while not self._unread and not self._got_eof:
            with self._guarded():
                kind, body = await self._connection.receive()
            if kind is Kind.ERROR:
                self._exchange.close()
                raise from_failure(frames.decode(body, Failure))
            if kind not in (Kind.DATA, Kind.END):
                raise ProtocolError(f"{kind.name} frame in a tunnel")
            self._unread, self._got_eof = body, kind is Kind.END
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def aclose(self) -> None:
        """Close the sending side, and then the tunnel. Data that is still unread is dropped."""
        try:
            with anyio.move_on_after(_CLOSE_TIMEOUT, shield=True), suppress(OSError):
                await self.send_eof()
            if self._got_eof:
                # The host closes last: a VMM may drop what the guest has yet to take.
                with suppress(OSError), self._guarded():
                    await self._connection.receive()
        finally:
            self._exchange.close()

    async def _send(self, *parts: bytes | memoryview) -> None:
        with self._guarded():
            try:
                await self._connection.send(*parts)
            except anyio.get_cancelled_exc_class():
                self._exchange.close()  # A frame may be half sent.
                raise

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            if self._link.closed:
                raise Disconnected
            with self._link.pending():
                yield
        except Disconnected:
            raise os_error(errno.ECONNRESET, "tunnel") from None


def connect_call(target: int | Text) -> Connect:
    if not isinstance(target, int):
        return Connect(path=os.fsencode(target))
    if not 0 < target <= 0xFFFF:
        raise InvalidArgument(f"{target} is not a port: those go from 1 to 65535")
    return Connect(target)


async def open_to(link: Link, target: int | Text) -> AsyncTunnel:
    return await establish(link, connect_call(target))


async def establish(link: Link, call: Connect | Accept, boot: str | None = None) -> AsyncTunnel:
    exchange = Exchange(link, call, boot)
    try:
        [(kind, body)] = await exchange.receive(most=1)
        if kind is not Kind.EVENT:
            raise ProtocolError("a tunnel did not begin with its event")
        tunnel = AsyncTunnel(link, exchange, call)
        tunnel._dialled = frames.decode(body, Dialled)
    except BaseException:
        exchange.close()
        raise
    return tunnel
