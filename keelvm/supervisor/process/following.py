"""Logging what only the guest sees: its jobs, and the names and ports that it refuses itself.

The guest keeps each until a later call shows that it was logged. It can make up as many as it
likes, so a reply has a limit, and the pause before the next call grows with it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import anyio

from vsock_rpc import AsyncGuest, GuestError, Unsupported, internal

from ... import history
from ...egress import log
from ...home.folders import Folder
from . import endpoint

_PAUSE = 0.2
_RETRY = 1.0
_TIMEOUT = 10
_MAX_CATCHING_UP = 10  # Calls.


class Follower(ABC):
    _lines_per_second: int

    def __init__(self) -> None:
        self._offset = 0
        self._is_supported = True  # A guest from an older snapshot lacks the call.

    async def follow(self) -> None:
        async with internal.without_pings(endpoint.DIRECT) as guest:
            while self._is_supported:
                try:
                    count = await self._try(guest, wait=True)
                except (GuestError, OSError):  # As during a snapshot.
                    await anyio.sleep(_RETRY)
                else:
                    await anyio.sleep(_PAUSE + count / self._lines_per_second)

    async def catch_up(self) -> None:
        """Log all until now, unless the guest does not answer. A saved guest then keeps none."""
        with anyio.move_on_after(_TIMEOUT), suppress(GuestError, OSError):
            async with internal.without_pings(endpoint.DIRECT) as guest:
                for _ in range(_MAX_CATCHING_UP):
                    if not (self._is_supported and await self._try(guest, wait=False)):
                        return

    async def _try(self, guest: AsyncGuest, *, wait: bool) -> int:
        try:
            return await self._fetch(guest, wait=wait)
        except Unsupported:
            self._is_supported = False
            return 0

    def _skip_known(self, offset: int, count: int) -> int:
        """How many of a reply's items another call has brought meanwhile."""
        known, self._offset = max(self._offset - offset, 0), max(self._offset, offset + count)
        return known

    @abstractmethod
    async def _fetch(self, guest: AsyncGuest, *, wait: bool) -> int:
        """Returns how many the guest sent."""


class Refusals(Follower):
    _lines_per_second = 100

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.on_refusal: Callable[[str | None, int | None], None] = lambda name, port: None
        self._path = path

    async def _fetch(self, guest: AsyncGuest, *, wait: bool) -> int:
        reply = await internal.refusals(guest, self._offset, wait=wait)
        for refusal in reply.refusals[self._skip_known(reply.offset, len(reply.refusals)) :]:
            log.write_refusal(self._path, refusal.name, refusal.port)
            self.on_refusal(refusal.name, refusal.port)
        return len(reply.refusals)


class Jobs(Follower):
    _lines_per_second = 1000

    def __init__(self, folder: Folder, secrets: Callable[[], Iterable[str]]) -> None:
        super().__init__()
        self._folder, self._secrets = folder, secrets

    async def _fetch(self, guest: AsyncGuest, *, wait: bool) -> int:
        reply = await internal.job_records(guest, self._offset, wait=wait)
        if 0 < self._offset < reply.offset:
            missed = reply.offset - self._offset
            history.add_event(
                self._folder, f"{missed} starts and ends of jobs came too fast to keep"
            )
        new = reply.jobs[self._skip_known(reply.offset, len(reply.jobs)) :]
        history.add_jobs(self._folder, new, self._secrets())
        return len(reply.jobs)
