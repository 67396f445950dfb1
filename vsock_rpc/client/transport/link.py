"""All of one client's connections to a guest, and the watch on whether it still lives."""

import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import anyio

from ...wire.errors import GuestError, GuestLost
from ...wire.jobs import Stdin
from ...wire.system import Leave, Ping
from ...wire.tunnels import Accept, Connect
from ..tasks import Background, helper_tasks
from .address import Address
from .connection import Connection, Cut
from .pool import Lane
from .retries import Exchange, TypedCall

T = TypeVar("T")

# Together, with the ping's, these stay under the guest's 1,000 connections.
SHORT_CONNECTIONS = 64
STREAM_CONNECTIONS = 512
STDIN_CONNECTIONS = 128
TUNNEL_CONNECTIONS = 256

_FIRST_GREETING = 0.5
_PING_INTERVAL = 1.0
_MAX_IDLE_FAILURES = 100  # Or a client that is never closed would dial a dead guest for ever.
_TICK = 0.25
_LEAVE_TIMEOUT = 5.0


def new_id() -> str:
    return os.urandom(6).hex()


class Link:
    def __init__(self, address: Address, patience: float) -> None:
        self.address = address
        self.patience = patience
        self.owner = new_id()
        self.short = Lane(SHORT_CONNECTIONS, self._new_connection, resumable=False)
        self.streams = Lane(STREAM_CONNECTIONS, self._new_connection, resumable=True)
        self.stdin = Lane(STDIN_CONNECTIONS, self._new_connection, resumable=True)
        self.tunnels = Lane(TUNNEL_CONNECTIONS, self._new_connection, resumable=False)
        self._pings = Lane(1, self._new_connection, resumable=False)
        self.claims: set[str] = set()  # What the guest would end if we stayed away.
        self._readers: Counter[str] = Counter()
        self._releases: deque[str] = deque()
        self.forwards: set[Background] = set()
        self.is_excused: Callable[[], bool] = bool  # True while the guest is known to be frozen.
        self.pinging = True  # The VMM's own parent needs no ping to learn of its end.
        self.losses = 0
        self.closed = False
        self._pending = 0
        self._heard = False
        self._keeper: Background | None = None
        self._nap: anyio.CancelScope | None = None

    async def wait_for_boot(self, timeout: float | None) -> None:
        reason, wait = "it did not answer", _FIRST_GREETING
        with anyio.move_on_after(timeout):
            while True:
                connection = await self.short.take()
                try:
                    # Before 1.16, Firecracker can lose a connection made just after a restore.
                    with anyio.move_on_after(wait):
                        await connection.open()
                        return
                    wait *= 2
                except Cut as cut:
                    reason = str(cut)
                finally:
                    self.short.give_back(connection, reusable=connection.greeted)
                await anyio.sleep(0.02)
        raise GuestLost(f"no guest at {self.address} after {timeout:g} s: {reason}")

    async def call(self, call: TypedCall[T], boot: str | None = None) -> T:
        """Make a call that has one reply. With `boot`, only that boot of the guest may get it."""
        return await Exchange(self, call, boot).result()

    def lane_for(self, call: TypedCall[object]) -> Lane:
        if isinstance(call, Stdin):
            return self.stdin
        if isinstance(call, Connect | Accept):
            return self.tunnels
        return self.streams if call.streams or call.waits else self.short

    def hold(self, job: str, reader: object) -> Callable[[], None]:
        """Have the guest keep a job's output until each reader has finished or been dropped.

        Returns what a reader calls when it has finished.
        """
        self._readers[job] += 1
        self.claims.add(job)
        # The garbage collector may call this in any thread, so it only leaves a note.
        let_go = weakref.finalize(reader, self._releases.append, job)

        def finish() -> None:
            if let_go.alive and self._readers[job] - self._releases.count(job) <= 1:
                self.claims.discard(job)
            let_go()

        return finish

    @contextmanager
    def releases(self) -> Iterator[list[str]]:
        """The jobs to release. They are kept for another call if this one fails."""
        jobs = []
        while self._releases:
            self._readers[job := self._releases.popleft()] -= 1
            if not self._readers[job]:
                del self._readers[job]
                jobs.append(job)
        try:
            yield jobs
        except BaseException:
            self._readers.update(jobs)
            self._releases.extend(jobs)
            raise

    @contextmanager
    def pending(self) -> Iterator[None]:
        """While a call waits, the guest is pinged."""
        if self.closed:
            raise GuestError("the client is closed")
        if self.pinging:
            self._keeper = self._keeper or Background(self._keep)
        if self._nap:
            self._nap.cancel()
        self._pending += 1
        try:
            yield
        finally:
            self._pending -= 1

    async def close(self, *, leave: bool = True) -> None:
        if self.closed:
            return
        try:
            while self.forwards:
                await self.forwards.pop().stop()
            if leave and (self.claims or self._releases):
                with anyio.move_on_after(_LEAVE_TIMEOUT, shield=True), suppress(GuestError):
                    await self.call(Leave(self.owner))
        finally:
            self.closed = True
            self._cut_all()
            if self._keeper:
                await self._keeper.stop()

    def _new_connection(self) -> Connection:
        return Connection(self.address, self._hear)

    def _hear(self) -> None:
        self._heard = True

    def _cut_all(self) -> None:
        self.losses += 1
        self.forget_connections()

    def forget_connections(self) -> None:
        for lane in (self.short, self.streams, self.stdin, self.tunnels, self._pings):
            lane.close_all()

    async def _keep(self) -> None:
        failures = 0
        while True:
            await anyio.sleep(_PING_INTERVAL)
            await self._ping()
            failures = 0 if self._pings.idle else failures + 1
            if self._pending:
                continue
            if not self.claims or failures > _MAX_IDLE_FAILURES:
                self._keeper = None
                return
            if failures:
                continue
            # The open connection proves that we are here. If it ends, we come back at once.
            with anyio.CancelScope() as self._nap, suppress(Cut):
                await self._pings.idle[0].wait_readable()
            self._nap = None

    async def _ping(self) -> None:
        with suppress(GuestError, OSError), self.releases() as jobs:
            async with helper_tasks() as group:
                group.start_soon(self._count_silence)
                await Exchange(self, Ping(self.owner, jobs), lane=self._pings).result()

    async def _count_silence(self) -> None:
        # In ticks, not by the clock, so that a pause of our own process is not held against it.
        silence = 0.0
        while silence < self.patience:
            self._heard = False
            await anyio.sleep(_TICK)
            silence = 0 if self._heard else silence + _TICK
            if silence >= min(1, self.patience) and self.is_excused():
                silence = 0
        self._cut_all()
