"""Receiving a stream from the host exactly once, over as many connections as it needs.

Each call that carries a part of the stream is an attempt, and names the offset it starts at.

Invariants:
- One attempt runs at a time, and the newest wins: it cancels the one before and waits for it.
- `position` counts the bytes delivered. The caller adds to it as it delivers them, and must not
  let a cancellation come between the two.
- An attempt may start before `position`, and then its repeated bytes are skipped. One that
  starts past it would leave a gap, and is a `Conflict`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from vsock_rpc.wire.errors import Conflict

from .connection import Disconnected


class ResumableInput:
    def __init__(self) -> None:
        self.position = 0
        self.ended = False
        self._repeated = 0
        self._lock = trio.Lock()
        self._latest = trio.CancelScope()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Take over from an earlier call, whose connection may not yet look dead from here."""
        self._latest.cancel()
        self._latest = scope = trio.CancelScope()
        with scope:
            async with self._lock:
                yield
        if scope.cancelled_caught:
            raise Disconnected

    def resume_at(self, offset: int) -> None:
        if offset > self.position:
            raise Conflict(f"the stream resumes at byte {offset}, but only {self.position} came")
        self._repeated = self.position - offset

    def skip_repeated(self, data: bytes) -> bytes:
        """The part of `data` that no earlier attempt has delivered."""
        skip = min(len(data), self._repeated)
        self._repeated -= skip
        return data[skip:]

    async def stop(self) -> None:
        """Cancel the current attempt, and return once none is running."""
        while True:
            with suppress(Disconnected):
                async with self.attempt():
                    return
