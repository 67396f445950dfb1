"""Background tasks whose failure must not end PID 1."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVarTuple

import trio

from . import console

Args = TypeVarTuple("Args")


class Tasks:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery

    def start(self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        async def guarded() -> None:
            try:
                await function(*args)
            except Exception as error:
                console.log_bug(error)

        self._nursery.start_soon(guarded)


@asynccontextmanager
async def helper_tasks() -> AsyncIterator[trio.Nursery]:
    """A nursery that ends with its body, and raises the first error as itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
