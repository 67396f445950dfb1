"""Call threads, which serve a short call from start to end while the event loop sleeps.

A call begins as a coroutine that one of these threads runs. It stays there for as long as it needs
nothing of trio, and does its blocking work on the spot. Otherwise it moves to the loop for good.

Invariants:
- The services' state belongs to whoever has the turn: the loop, except while it waits for events,
  or one call thread, except inside `run`. So, as in trio, nothing changes between two `await`s.
- Code that a call thread may run uses trio only after `to_loop`, or through `soon`.
- One call thread never blocks, so a stuck filesystem cannot keep a call from being read.
"""

import threading
import types
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import trio

T = TypeVar("T")

COUNT = 4
_FILE_WORKERS = trio.CapacityLimiter(16)

on_loop = trio.lowlevel.in_trio_run

_turn, _next_turn = threading.Lock(), threading.Lock()
end_turn = _turn.release


class _State:
    blocked = 0
    loop: trio.lowlevel.TrioToken


def take_turn() -> None:
    with _next_turn:  # Or a busy loop would take it back before a waiting thread has woken.
        _turn.acquire()


class _LoopTurns(trio.abc.Instrument):
    def before_io_wait(self, timeout: float) -> None:
        end_turn()

    def after_io_wait(self, timeout: float) -> None:
        take_turn()


@asynccontextmanager
async def taking_turns() -> AsyncIterator[None]:
    """Have the loop share the turn with the call threads. After the block, it keeps the turn."""
    _State.loop = trio.lowlevel.current_trio_token()
    take_turn()
    trio.lowlevel.add_instrument(turns := _LoopTurns())
    try:
        yield
    finally:
        trio.lowlevel.remove_instrument(turns)


def soon(function: Callable[[], object]) -> None:
    """Call it on the loop: at once, if that is where we are. It must not raise."""
    if on_loop():
        function()
    else:
        _State.loop.run_sync_soon(function)


@types.coroutine
def to_loop() -> Generator[None, None, None]:
    """Go on as a task of the loop. Others may run meanwhile."""
    if not on_loop():
        yield  # To `Tasks.start`.


def may_block() -> bool:
    """Whether `run` would do its work in this thread."""
    return not on_loop() and _State.blocked < COUNT - 1


async def run(work: Callable[[], T], limiter: trio.CapacityLimiter = _FILE_WORKERS) -> T:
    """Do blocking work: here if that holds up no one, and else in one of trio's workers."""
    if not may_block():
        await to_loop()
        return await trio.to_thread.run_sync(work, limiter=limiter)
    _State.blocked += 1
    end_turn()
    try:
        return work()
    finally:
        take_turn()
        _State.blocked -= 1


def check_cancelled() -> None:
    """For long loops inside `run`, so that a shutdown does not have to wait for a worker."""
    with suppress(RuntimeError):  # This is a call thread, for which a shutdown does not wait.
        trio.from_thread.check_cancelled()


class Waiters:
    """Tasks that wait for a change. A wait can end without one, so check again after it."""

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()

    async def wait(self) -> None:
        await (self._lot.park() if on_loop() else to_loop())

    def wake(self) -> None:
        if self._lot:
            soon(self._lot.unpark_all)
