"""Taking a stream from the host exactly once, over as many connections as it needs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import trio

from vsock_rpc.wire.errors import Conflict

from .connection import Connection, Disconnected


class Intake:
    def __init__(self) -> None:
        self.position = 0
        self.ended = False
        self._lock = trio.Lock()
        self._latest: trio.CancelScope | None = None

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Take over from an earlier call, whose connection may not yet look dead from here."""
        if self._latest:
            self._latest.cancel()
        with trio.CancelScope() as scope:
            self._latest = scope
            async with self._lock:
                yield
        if scope.cancelled_caught:
            raise Disconnected

    async def receive(
        self, connection: Connection, offset: int, write: Callable[[memoryview], Awaitable[int]]
    ) -> None:
        """Pass on the data that starts at `offset`, less what an earlier attempt delivered."""
        if offset > self.position:
            raise Conflict(f"the stream resumes at byte {offset}, but only {self.position} came")
        while (data := await connection.receive_data()) is not None:
            start, offset = offset, offset + len(data)
            while self.position < offset:
                self.position += await write(memoryview(data)[self.position - start :])

    async def stop(self) -> None:
        """Return once no attempt is under way."""
        while True:
            with suppress(Disconnected):
                async with self.attempt():
                    return
