"""Receiving a stream from the host exactly once, over as many connections as it needs.

Each call that carries a part of the stream is an attempt, and names the offset it starts at.

Invariants:
- One attempt runs at a time, and the newest wins: it cuts off the one before and waits for it.
- `position` counts the bytes delivered. The caller adds to it as it delivers them.
- An attempt may start before `position`, and then its repeated bytes are skipped. One that
  starts past it would leave a gap, and is a `Conflict`.
"""

from collections.abc import Awaitable, Callable

from vsock_rpc.wire.errors import Conflict

from ..threads import Waiters
from .connection import Connection, Disconnected


class ResumableInput:
    def __init__(self) -> None:
        self.position = 0
        self.ended = False
        self._repeated = 0
        self._running = False
        self._changed = Waiters()
        self._latest: Connection | None = None

    async def attempt(
        self, connection: Connection | None, work: Callable[[], Awaitable[None]]
    ) -> None:
        """Take over from an earlier call, whose connection may not yet look dead from here."""
        if self._latest:
            self._latest.cut()
        self._latest = connection
        self._changed.wake()
        while (is_newest := connection in (None, self._latest)) and self._running:
            await self._changed.wait()
        if not is_newest:
            raise Disconnected
        self._running = True
        try:
            await work()
        finally:
            self._running = False
            self._latest = None if self._latest is connection else self._latest
            self._changed.wake()

    def resume_at(self, offset: int) -> None:
        if offset > self.position:
            raise Conflict(f"the stream resumes at byte {offset}, but only {self.position} came")
        self._repeated = self.position - offset

    def skip_repeated(self, data: bytes) -> bytes:
        """The part of `data` that no earlier attempt has delivered."""
        skip = min(len(data), self._repeated)
        self._repeated -= skip
        return data[skip:]
