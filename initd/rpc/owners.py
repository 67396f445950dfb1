"""Owners: the clients that jobs, uploads and listeners belong to.

An owner is present while a connection that has named it is open. Once it has been absent for
the grace period, all that it holds is ended.
"""

from collections.abc import Awaitable, Callable

import trio

from .. import threads
from ..tasks import Tasks
from .connection import Connection


class Owners:
    def __init__(self, tasks: Tasks, grace: float) -> None:
        self._tasks = tasks
        self._grace = grace
        self._connections: dict[str, set[Connection]] = {}
        self._countdowns: dict[str, trio.CancelScope] = {}
        self.cleanups: list[Callable[[str], Awaitable[None]]] = []

    def add_connection(self, owner: str | None, connection: Connection) -> None:
        """Count the owner as present until this connection closes."""
        if owner is None or connection in self._connections.get(owner, ()):
            return
        self._connections.setdefault(owner, set()).add(connection)
        connection.on_close.callback(self._disconnected, owner, connection)
        if countdown := self._countdowns.pop(owner, None):
            threads.soon(countdown.cancel)

    def is_present(self, owner: str) -> bool:
        return owner in self._connections

    async def clean_up(self, owner: str) -> None:
        """End all that the owner holds."""
        for cleanup in self.cleanups:
            await cleanup(owner)

    async def clean_up_absent(self) -> None:
        """Clean up after the absent owners now, without waiting for their grace to end."""
        for owner, countdown in list(self._countdowns.items()):
            countdown.cancel()
            self._countdowns.pop(owner, None)
            await self.clean_up(owner)

    def _disconnected(self, owner: str, connection: Connection) -> None:
        self._connections[owner].remove(connection)
        if not self._connections[owner]:
            del self._connections[owner]
            self._countdowns[owner] = countdown = trio.CancelScope()
            self._tasks.start(self._count_down, owner, countdown)

    async def _count_down(self, owner: str, countdown: trio.CancelScope) -> None:
        await threads.to_loop()
        with countdown:
            await trio.sleep(self._grace)
        if self._countdowns.get(owner) is countdown:
            del self._countdowns[owner]
            await self.clean_up(owner)
