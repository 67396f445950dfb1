"""The connection pool. Each kind of call has a lane, so that none can starve another."""

from collections.abc import Callable

import anyio

from .connection import Connection

_MAX_IDLE = 16
# While calls are queued, one that has been quiet for this long gives up its connection.
_TURN = 1.0


class Lane:
    def __init__(self, size: int, new: Callable[[], Connection], *, resumable: bool) -> None:
        self._size = size
        self._new = new
        self._resumable = resumable
        self._busy: set[Connection] = set()
        self._queue = anyio.Lock(fast_acquire=True)
        self._freed: anyio.Event | None = None
        self.idle: list[Connection] = []

    async def take(self) -> Connection:
        """A connection, which may still have to be opened."""
        async with self._queue:
            while len(self._busy) >= self._size and not self._make_room():
                self._freed = anyio.Event()
                with anyio.move_on_after(_TURN / 4):
                    await self._freed.wait()
        while self.idle:
            if (connection := self.idle.pop()).is_quiet():
                break
            connection.close()
        else:
            connection = self._new()
        connection.last_used, connection.can_yield = anyio.current_time(), False
        self._busy.add(connection)
        return connection

    def give_back(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if reusable and len(self.idle) < _MAX_IDLE:
            self.idle.append(connection)
        else:
            connection.close()
        if self._freed is not None:
            self._freed.set()

    def close_all(self) -> None:
        for connection in [*self._busy, *self.idle]:
            self.give_back(connection, reusable=False)
        self.idle.clear()

    def _make_room(self) -> bool:
        """Taking turns means that calls which wait for each other cannot deadlock the pool.

        A call that a busy guest has yet to reach stays: sending it again would add to the load.
        """
        self._busy = {connection for connection in self._busy if not connection.closed}
        waiting = [connection for connection in self._busy if connection.can_yield]
        if len(self._busy) >= self._size and self._resumable and waiting:
            quietest = min(waiting, key=lambda connection: connection.last_used)
            if anyio.current_time() - quietest.last_used >= _TURN:
                self.give_back(quietest, reusable=False)
        return len(self._busy) < self._size
