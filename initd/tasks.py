"""Background tasks whose failure must not end PID 1."""

from collections.abc import Awaitable, Callable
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
                console.report(error)

        self._nursery.start_soon(guarded)
