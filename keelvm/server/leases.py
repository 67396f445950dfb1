"""Sandboxes that a server holds for its clients, each for a time."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, Protocol, TypeVar

import anyio
from msgspec import Struct

from ..errors import SandboxError

log = logging.getLogger("keelvm")

RETRY = 5.0


class Lease(Struct, kw_only=True):
    """What every API's record of a sandbox has. Times are seconds since 1970."""

    id: str
    token: str
    started: float
    timeout: int
    ends: float
    paused: bool = False  # Then it does not expire.
    request: str | None = None  # The key by which a repeated create is known.

    @property
    def seconds_left(self) -> float:
        return math.inf if self.paused else self.ends - time.time()


class Leased(Protocol):
    lock: anyio.Lock  # For whatever starts, stops or saves the sandbox.

    @property
    def lease(self) -> Lease: ...


L = TypeVar("L", bound=Leased)


class Expiry(Generic[L]):
    """Calls `end`, under the sandbox's lock, for each lease in `held` that has run out.

    Each supervisor ends its VM on time, with or without a server. This is for clearing up.
    """

    def __init__(self, held: Mapping[str, L], end: Callable[[L], Awaitable[None]]) -> None:
        self._held = held
        self._end = end
        self._changed = anyio.Event()

    def note_change(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed = anyio.Event()
            for one in list(self._held.values()):
                if one.lease.seconds_left <= 0 and not one.lock.locked():
                    await self._expire(one)
            left = min((one.lease.seconds_left for one in self._held.values()), default=math.inf)
            with anyio.move_on_after(left if left > 0 else RETRY):
                await self._changed.wait()

    async def _expire(self, one: L) -> None:
        try:
            async with one.lock:
                if one.lease.seconds_left <= 0:
                    await self._end(one)
        except (SandboxError, OSError) as error:
            log.warning("%s could not be expired: %s", one.lease.id, error)
