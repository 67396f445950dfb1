"""The record of recent changes, which makes it safe to send one again."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio
from msgspec import msgpack, structs

from vsock_rpc.wire.base import Change
from vsock_rpc.wire.errors import Conflict

# A result is kept this long, unless that would mean more than MAX_RESULTS of them.
KEEP_SECONDS = 60.0
MAX_RESULTS = 16384


def fingerprint(message: object) -> int:
    return hash(msgpack.encode(message))


class Record(NamedTuple):
    fingerprint: int
    result: bytes
    finished: float


class Ledger:
    def __init__(self) -> None:
        self._running: dict[str, trio.Event] = {}
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._forgotten_until = float("-inf")

    async def once(self, call: Change, work: Callable[[], Awaitable[bytes]]) -> bytes:
        """The result of `work`, which runs only for the first copy of `call` to arrive."""
        while call.id in self._running:
            await self._running[call.id].wait()
        mark = fingerprint(structs.replace(call, age=0.0))
        if record := self.find(call.id, mark, call.age):
            return record.result
        self._running[call.id] = done = trio.Event()
        try:
            result = await work()
            self.record(call.id, mark, result)
            return result
        finally:
            del self._running[call.id]
            done.set()

    def find(self, call_id: str, mark: int, age: float) -> Record | None:
        """The call's record, or None if it has certainly not run."""
        record = self._records.get(call_id)
        if record and record.fingerprint != mark:
            raise Conflict(f"id {call_id!r} was used with other arguments")
        if not record and age and trio.current_time() - age - 1 <= self._forgotten_until:
            raise Conflict(f"call {call_id!r} is too old to repeat safely; it may have run")
        return record

    def record(self, call_id: str, mark: int, result: bytes = b"") -> None:
        now = trio.current_time()
        self._records[call_id] = Record(mark, result, now)
        while True:
            oldest = next(iter(self._records.values()))
            if now - oldest.finished < KEEP_SECONDS and len(self._records) <= MAX_RESULTS:
                break
            self._records.popitem(last=False)
            self._forgotten_until = oldest.finished
