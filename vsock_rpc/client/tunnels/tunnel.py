"""One byte stream to or from a socket in the guest. It ends with its connection."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import anyio

from ...wire import frames
from ...wire.base import Call
from ...wire.errors import Failure, InvalidArgument, ProtocolError, from_failure, os_error
from ...wire.frames import Kind
from ...wire.tunnels import Connect
from ..jobs.commands import Text
from ..transport.connection import Cut
from ..transport.link import Link
from ..transport.retries import Exchange

_PIECE = 1 << 20
_CLOSE_TIMEOUT = 1.0


class AsyncTunnel:
    """One task may send while another receives. A break raises `ConnectionResetError`."""

    def __init__(self, link: Link, exchange: Exchange[object]) -> None:
        self._link = link
        self._exchange = exchange
        self._connection = exchange.connection
        self._sent_eof = False
        self._got_eof = False
        self._unread = b""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if exc_info[0]:
            self._exchange.close()  # The peer must not take what it has for the whole.
        else:
            await self.aclose()

    async def send(self, data: bytes) -> None:
        if self._sent_eof:
            raise os_error(errno.EPIPE, "send")
        for start in range(0, len(data), _PIECE):
            piece = memoryview(data)[start : start + _PIECE]
            await self._send(frames.header(Kind.DATA, len(piece)), piece)

    async def send_eof(self) -> None:
        """Half-close: the peer reads the end, and can still answer."""
        if not self._sent_eof:
            self._sent_eof = True
            await self._send(frames.END)

    async def receive(self, size: int = _PIECE) -> bytes:
        """Up to `size` bytes, or none once the peer has ended its side."""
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
                raise Cut
            with self._link.pending():
                yield
        except Cut:
            raise os_error(errno.ECONNRESET, "tunnel") from None


def connect_call(target: int | Text) -> Connect:
    if not isinstance(target, int):
        return Connect(path=os.fsencode(target))
    if not 0 < target <= 0xFFFF:
        raise InvalidArgument(f"{target} is not a port: those go from 1 to 65535")
    return Connect(target)


async def open_to(link: Link, target: int | Text) -> AsyncTunnel:
    return await establish(link, connect_call(target))


async def establish(link: Link, call: Call, boot: str | None = None) -> AsyncTunnel:
    exchange = Exchange(link, call, boot)
    try:
        if (await exchange.receive(most=1))[0][0] is not Kind.EVENT:
            raise ProtocolError("a tunnel did not begin with its event")
    except BaseException:
        exchange.close()
        raise
    return AsyncTunnel(link, exchange)
