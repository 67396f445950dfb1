"""Bounded logs of jobs' output. Stdout and stderr share one log, and so one offset.

Invariants:
- An offset counts bytes from the job's start, and never changes its meaning. A log has the bytes
  from `start` to `end` in the order they were read, and drops only its oldest.
- A log that is held for an owner drops nothing that the owner has not acknowledged. When it is
  full it has no `room`, so the job's pipe fills and the job waits.
- Any other log always has room, and drops its oldest output to make it.
- A log takes at most MAX_LOG of memory, or MAX_HELD while held. All logs share SHARED_MEMORY,
  but each may have MIN_LOG beyond that, so that no job can stall another.
- When the shared memory runs out, the logs of finished jobs are cleared, oldest first, and
  those that their owner has read before the rest.
"""

from collections import deque

import trio

from vsock_rpc.wire.frames import Frame, Kind

from ..threads import Waiters

MAX_LOG = 1 << 20
MAX_HELD = 3 << 20  # For an owner: room for one batch while the two before it are on their way.
MIN_LOG = 16 << 10  # What a job can count on when others have used up the shared memory.
SHARED_MEMORY = 32 << 20

_BATCH = (1 << 20) - (64 << 10)  # With its header, it fits a socket's buffer.
_MERGE_BELOW = 8 << 10
# What a chunk costs beyond its bytes. Without it, tiny writes would dodge the bounds.
_OVERHEAD = 128


class Pool:
    """The memory that all logs share."""

    def __init__(self) -> None:
        self.used = 0
        # Logs of jobs that are over, oldest first: those that their owner has read, and the rest.
        self.read: dict[Log, None] = {}
        self.unread: dict[Log, None] = {}

    def reclaim(self, wanted: int) -> int:
        """How much is free, after dropping old jobs' output to get `wanted`."""
        for logs in (self.read, self.unread):
            while logs and SHARED_MEMORY - self.used < wanted:
                next(iter(logs)).clear()
        return SHARED_MEMORY - self.used


class Log:
    def __init__(self, pool: Pool, *, held: bool) -> None:
        self._pool = pool
        self._chunks: deque[Frame] = deque()
        self._cost = 0
        self._acked = 0 if held else None  # Nothing past this may be dropped.
        self._unacked_chunks = 0
        self.changed = Waiters()
        self._room_freed = Waiters()
        self.start = 0
        self.end = 0
        self.finished = trio.Event()  # All that the command wrote before it ended is in.

    @property
    def held(self) -> bool:
        return self._acked is not None

    def room(self) -> int:
        """How much may be appended now."""
        room = self._capacity(_BATCH) - _OVERHEAD
        if self._acked is not None:
            room -= self.end - self._acked + self._unacked_chunks * _OVERHEAD
        return max(0, min(room, _BATCH))

    async def wait_for_room(self) -> None:
        while not self.room():
            await self._room_freed.wait()

    def append(self, kind: Kind, data: bytes) -> None:
        chunks, cost = self._chunks, len(data)
        capacity = self._capacity(cost + _OVERHEAD)
        if chunks and chunks[-1][0] is kind and len(chunks[-1][1]) + len(data) <= _MERGE_BELOW:
            chunks[-1] = kind, chunks[-1][1] + data
        else:
            chunks.append((kind, data))
            cost += _OVERHEAD
            self._unacked_chunks += 1
        self.end += len(data)
        self._charge(cost)
        self._shrink(capacity)
        self.changed.wake()

    def finish(self) -> None:
        self.finished.set()
        self.changed.wake()

    def read(self, offset: int, stop: int) -> list[Frame]:
        """A batch of what lies between two offsets, the first no earlier than `start`."""
        found = self._from(offset)
        batch = []
        limit = offset + _BATCH  # It falls between chunks, since cutting one copies it.
        while found and offset < stop and offset + len(found[-1][1]) <= limit:
            kind, data = found.pop()
            batch.append((kind, data[: stop - offset]))
            offset += len(data)
        return batch

    def acknowledge(self, offset: int) -> None:
        if self._acked is not None and self._acked < offset <= self.end:
            self._acked = offset
            self._unacked_chunks = len(self._from(offset))
            self._shrink(MAX_LOG)
            self._room_freed.wake()

    def release(self) -> None:
        """Stop holding output back for the owner."""
        self._acked = None
        self._shrink(MAX_LOG)
        self._room_freed.wake()

    def retire(self, *, was_read: bool) -> None:
        """Nothing more will be written, so the memory may be taken when a live job needs it."""
        if self._cost:
            (self._pool.read if was_read else self._pool.unread)[self] = None

    def clear(self) -> None:
        self._pool.read.pop(self, None)
        self._pool.unread.pop(self, None)
        self._chunks.clear()
        self._charge(-self._cost)
        self.start = self.end

    def _from(self, offset: int) -> list[Frame]:
        """The chunks from `offset` on, newest first: readers are mostly near the end."""
        found: list[Frame] = []
        left = self.end - offset
        for kind, data in reversed(self._chunks):
            if left <= 0:
                break
            found.append((kind, data[-left:]))
            left -= len(data)
        return found

    def _capacity(self, growth: int) -> int:
        most = MAX_HELD if self.held else MAX_LOG
        growth = min(growth, most - self._cost)
        return max(MIN_LOG, min(most, self._cost + self._pool.reclaim(growth)))

    def _shrink(self, capacity: int) -> None:
        limit = self.end if self._acked is None else self._acked
        while self._cost > capacity and self.start < limit:
            kind, data = self._chunks.popleft()
            # Cutting a chunk copies it, which is not worth it for what its owner has read.
            excess = len(data) if self.held else self._cost - capacity
            count = min(len(data), excess, limit - self.start)
            self.start += count
            self._charge(-count)
            if count < len(data):
                self._chunks.appendleft((kind, data[count:]))
            else:
                self._charge(-_OVERHEAD)

    def _charge(self, cost: int) -> None:
        self._cost += cost
        self._pool.used += cost
