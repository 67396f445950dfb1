"""Taking a stream from the host exactly once, over as many connections as it needs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from vsock_rpc.wire.errors import Conflict

from .connection import Disconnected


class Intake:
    def __init__(self) -> None:
        self.position = 0
        self.ended = False
        self._repeated = 0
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

    def resume_at(self, offset: int) -> None:
        if offset > self.position:
            raise Conflict(f"the stream resumes at byte {offset}, but only {self.position} came")
        self._repeated = self.position - offset

    def fresh(self, data: bytes) -> bytes:
        """What an earlier attempt has not delivered. Add to `position` as this is delivered."""
        skip = min(len(data), self._repeated)
        self._repeated -= skip
        return data[skip:]

    async def stop(self) -> None:
        """Return once no attempt is under way."""
        while True:
            with suppress(Disconnected):
                async with self.attempt():
                    return
