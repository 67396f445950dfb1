"""A non-blocking socket. anyio's own streams support neither vsock nor sending a reset."""

import errno
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import anyio

from ...wire import frames

RECEIVE_SIZE = 1 << 20
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # Not on every macOS.


class Disconnected(Exception):
    """The connection is dead, though the guest may be alive."""


class NotListening(Disconnected):
    """Nothing listens at the address, so the VMM is gone or has yet to start."""


class Socket:
    def __init__(self, raw: socket.socket) -> None:
        raw.setblocking(False)
        self.raw = raw
        self._closing = False
        self._waiters = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._closing or self.raw.fileno() < 0

    def close(self) -> None:
        """Whoever is waiting on the socket gets `OSError`."""
        if not self.closed:
            self._closing = True
            anyio.notify_closing(self.raw)
            self._release()

    def _release(self) -> None:
        # A waiter unregisters its descriptor as it wakes. If a new socket had that number by
        # then, that one would never be woken.
        if self._closing and not self._waiters:
            self.raw.close()

    def reset_on_close(self, reset: bool) -> None:
        self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    async def connect(self, address: Any) -> None:
        if (code := self.raw.connect_ex(address)) == errno.EINPROGRESS:
            await self._wait(anyio.wait_writable)
            code = self.raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def accept(self) -> "Socket":
        while True:
            await self.wait_readable()
            with suppress(BlockingIOError, ConnectionError):
                return Socket(self.raw.accept()[0])

    async def send(self, *parts: bytes | memoryview) -> None:
        pending = list(parts)
        while pending:
            try:
                frames.consume(pending, self.raw.sendmsg(pending[:512], [], _NO_SIGNAL))
            except BlockingIOError:
                await self._wait(anyio.wait_writable)

    async def receive(self) -> bytes:
        while True:
            await self.wait_readable()
            with suppress(BlockingIOError):
                return self.raw.recv(RECEIVE_SIZE)

    async def wait_readable(self) -> None:
        await self._wait(anyio.wait_readable)

    async def _wait(self, ready: Callable[[socket.socket], Awaitable[None]]) -> None:
        if not self.closed:
            self._waiters += 1
            try:
                with suppress(anyio.ClosedResourceError):
                    await ready(self.raw)
            finally:
                self._waiters -= 1
                self._release()
        if self.closed:
            raise OSError(errno.EBADF, "the connection was closed")
