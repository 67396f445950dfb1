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

# A result is kept this long, unless that would mean more than MAX_RESULTS of them.
KEEP_SECONDS = 60.0
MAX_RESULTS = 16384


def fingerprint_of(message: object) -> int:
    return hash(msgpack.encode(message))


def check_same_arguments(first: int, retry: int, subject: str) -> None:
    """Compare two fingerprints. `subject` begins the error's sentence."""
    if first != retry:
        raise Conflict(f"{subject} with other arguments")


class InFlight:
    """The ids whose first attempt is running.

    To claim an id, `wait` for it and then `track` it, with no `await` in between.
    """

    def __init__(self) -> None:
        self._done: dict[str, trio.Event] = {}

    def __len__(self) -> int:
        return len(self._done)

    @contextmanager
    def track(self, call_id: str) -> Iterator[None]:
        self._done[call_id] = trio.Event()
        try:
            yield
        finally:
            self._done.pop(call_id).set()

    async def wait(self, call_id: str) -> None:
        """Return once the id is not in flight. If it is not now, no other task runs meanwhile."""
        while call_id in self._done:
            await self._done[call_id].wait()

    async def wait_all(self) -> None:
        """Wait for the attempts that are running now."""
        for done in list(self._done.values()):
            await done.wait()


class Record(NamedTuple):
    fingerprint: int
    result: bytes
    finished: float


class Ledger:
    def __init__(self) -> None:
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
        elif age and trio.current_time() - age - 1 <= self._forgotten_until:
            raise Conflict(f"call {call_id!r} is too old to repeat safely; it may have run")
        return record

    def record(self, call_id: str, fingerprint: int, result: bytes = b"") -> None:
        now = trio.current_time()
        self._records[call_id] = Record(fingerprint, result, now)
        while True:
            oldest = next(iter(self._records.values()))
            if now - oldest.finished < KEEP_SECONDS and len(self._records) <= MAX_RESULTS:
                break
            self._records.popitem(last=False)
            self._forgotten_until = oldest.finished
