"""Background tasks whose failure must not end PID 1."""

import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

import trio

from . import console, threads

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Tasks:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery

    def start(self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """In a call thread it runs at once, and becomes a task only if it moves to the loop."""
        if threads.on_loop():
            with suppress(RuntimeError):  # A call that came as the service ended.
                self._nursery.start_soon(_guarded, function, *args)
        elif next(steps := _guarded(function, *args).__await__(), True) is None:
            threads.soon(lambda: self.start(_resume, steps))

    def repeat_in_thread(
        self, wait: Callable[[], T], handle: Callable[[T], Awaitable[None]]
    ) -> None:
        """Have a new thread `wait` without the turn, and start `handle` on each result."""

        def repeat() -> None:
            while True:
                result = wait()
                threads.take_turn()
                self.start(handle, result)
                threads.end_turn()

        threading.Thread(target=repeat, daemon=True).start()


async def _guarded(function: Callable[..., Awaitable[object]], *args: object) -> None:
    try:
        await function(*args)
    except Exception as error:
        console.log_bug(error)


@types.coroutine
def _resume(steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
    yield from steps


@asynccontextmanager
async def helper_tasks() -> AsyncIterator[trio.Nursery]:
    """A nursery that ends with its body, and raises the first error as itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
