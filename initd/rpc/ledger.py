"""The record of recent changes, which makes it safe for the host to send one again.

A change is a call with an id that the host chose. Each retry repeats the id, and gives as its
`age` the seconds since the first attempt.

Invariants:
- The work for an id runs at most once to its result. A retry waits while the first attempt is
  in flight, and then gets the recorded result, even if that is an error.
- An id stands for one set of arguments, compared by fingerprint. Other arguments are a `Conflict`.
- Records are dropped oldest first. A retry that is old enough for its record to have been
  dropped is a `Conflict`, and is never run.

Most changes go through `Ledger.once`. A job's start and an upload go on after their first call,
so the job table and `Uploads` keep that state themselves, and use `find` and `record`.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio
from msgspec import msgpack, structs

from vsock_rpc.wire.base import Change
from vsock_rpc.wire.errors import Conflict

from ..threads import Waiters

# A result is kept this long, unless that would mean more than MAX_RESULTS of them.
KEEP_SECONDS = 60.0
MAX_RESULTS = 16384


def fingerprint_of(message: object) -> int:
    return hash(msgpack.encode(message))


def check_same_arguments(first: int, retry: int, subject: str) -> None:
    """Compare two fingerprints. `subject` begins the error's sentence."""
    if first != retry:
        raise Conflict(f"{subject} with other arguments")


class InFlight(set[str]):
    """The ids whose first attempt is running.

    To claim an id, `wait` for it and then `track` it, with no `await` in between.
    """

    def __init__(self) -> None:
        self._ended = Waiters()

    @contextmanager
    def track(self, call_id: str) -> Iterator[None]:
        self.add(call_id)
        try:
            yield
        finally:
            self.remove(call_id)
            self._ended.wake()

    async def wait(self, *ids: str) -> None:
        """Wait for each in turn. If none is in flight now, no other task runs meanwhile."""
        for call_id in ids:
            while call_id in self:
                await self._ended.wait()


class Record(NamedTuple):
    fingerprint: int
    result: bytes
    finished: float


class Ledger:
    def __init__(self) -> None:
        self._now = trio.lowlevel.current_clock().current_time  # Call threads read it too.
        self._in_flight = InFlight()
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._forgotten_until = float("-inf")

    async def once(self, call: Change, work: Callable[[], Awaitable[bytes]]) -> bytes:
        """The result of `work`, which runs only for the first copy of `call` to arrive."""
        await self._in_flight.wait(call.id)
        fingerprint = fingerprint_of(structs.replace(call, age=0.0))
        if record := self.find(call.id, fingerprint, call.age):
            return record.result
        with self._in_flight.track(call.id):
            result = await work()
            self.record(call.id, fingerprint, result)
        return result

    def find(self, call_id: str, fingerprint: int, age: float) -> Record | None:
        """The call's record, or None if it has certainly not run."""
        record = self._records.get(call_id)
        if record:
            check_same_arguments(record.fingerprint, fingerprint, f"id {call_id!r} was used")
        elif age and self._now() - age - 1 <= self._forgotten_until:
            raise Conflict(f"call {call_id!r} is too old to repeat safely; it may have run")
        return record

    def record(self, call_id: str, fingerprint: int, result: bytes = b"") -> None:
        now = self._now()
        self._records[call_id] = Record(fingerprint, result, now)
        while True:
            oldest = next(iter(self._records.values()))
            if now - oldest.finished < KEEP_SECONDS and len(self._records) <= MAX_RESULTS:
                break
            self._records.popitem(last=False)
            self._forgotten_until = oldest.finished
