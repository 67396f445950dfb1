"""The starts and ends of jobs, kept until the host has written them down."""

from collections import deque
from itertools import islice

import trio

from vsock_rpc.wire import jobs as wire
from vsock_rpc.wire.jobs import JobInfo, Recorded

from .. import threads
from ..rpc.connection import Connection

_MAX_KEPT = 4096
_BATCHING_DELAY = 0.5  # A reply for each job would cost a good part of what a short one does.


class Journal:
    def __init__(self, *, is_wanted: bool) -> None:
        self._kept: deque[JobInfo] = deque(maxlen=_MAX_KEPT * is_wanted)
        self._end = 0  # How many there have ever been.
        self._added = threads.Waiters()

    def add(self, job: JobInfo) -> None:
        self._kept.append(job)
        self._end += 1
        self._added.wake()

    async def report(self, call: wire.GetRecords, connection: Connection) -> Recorded:
        while self._kept and self._end - len(self._kept) < call.offset:
            self._kept.popleft()
        if call.wait and len(self._kept) < wire.MAX_RECORDED:
            async with connection.cancel_on_disconnect():
                while not self._kept:
                    await self._added.wait()
                await trio.sleep(_BATCHING_DELAY)
        return Recorded([*islice(self._kept, wire.MAX_RECORDED)], self._end - len(self._kept))
