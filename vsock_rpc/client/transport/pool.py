"""A bounded pool of connections. Calls past the bound queue, in order.

A connection carries one call at a time. Calls that wait for each other, such as a job's reader
and its writer, could fill a pool and deadlock. So a full `resumable` pool evicts: it closes the
connection that has been silent longest, and that call queues again and resumes, as after any
lost connection. Only a call that waits for a job, a peer or its own reader is `evictable`. One
that a busy guest has yet to answer is not, since sending it again would add to the load.
"""

from collections.abc import Callable

import anyio

from .connection import Connection

_MAX_IDLE = 16
# While calls are queued, a connection that has been silent for this many seconds is evicted.
_EVICT_AFTER = 1.0


class Pool:
    def __init__(self, size: int, new: Callable[[], Connection], *, resumable: bool) -> None:
        self._size = size
        self._new = new
        self._resumable = resumable
        self._busy: set[Connection] = set()
        self._queue = anyio.Lock(fast_acquire=True)
        self._freed: anyio.Event | None = None
        self.idle: list[Connection] = []

    async def acquire(self) -> Connection:
        """A connection, which may still have to be opened."""
        async with self._queue:
            while len(self._busy) >= self._size and not self._evict():
                self._freed = anyio.Event()
                with anyio.move_on_after(_EVICT_AFTER / 4):
                    await self._freed.wait()
        while self.idle:
            if (connection := self.idle.pop()).is_reusable():
                break
            connection.close()
        else:
            connection = self._new()
        connection.last_used, connection.evictable = anyio.current_time(), False
        self._busy.add(connection)
        return connection

    def release(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if reusable and len(self.idle) < _MAX_IDLE:
            self.idle.append(connection)
        else:
            connection.close()
        if self._freed is not None:
            self._freed.set()

    def close_all(self) -> None:
        for connection in [*self._busy, *self.idle]:
            self.release(connection, reusable=False)
        self.idle.clear()

    def is_serving(self) -> bool:
        """Whether a call has a connection to the guest."""
        return any(connection.has_hello and not connection.closed for connection in self._busy)

    def free_descriptor(self) -> bool:
        """Close an idle connection, or evict a silent one. Return whether there was one."""
        if self.idle:
            self.idle.pop(0).close()
            return True
        return self._evict_quietest()

    def _evict(self) -> bool:
        """Evict one connection if that is needed and allowed. Return whether there is room."""
        self._busy = {connection for connection in self._busy if not connection.closed}
        if len(self._busy) >= self._size:
            self._evict_quietest()
        return len(self._busy) < self._size

    def _evict_quietest(self) -> bool:
        waiting = [connection for connection in self._busy if connection.evictable]
        if self._resumable and waiting:
            quietest = min(waiting, key=lambda connection: connection.last_used)
            if anyio.current_time() - quietest.last_used >= _EVICT_AFTER:
                self.release(quietest, reusable=False)
                return True
        return False
