"""Sending what blocking code produces, a batch of frames at a time."""

from collections.abc import Callable, Generator

import trio

from ..accounts import Account
from ..connection import Connection
from .workers import Workers

# The last batch is returned, not yielded, so that a short stream costs one trip to a thread.
Batches = Generator[list[bytes], None, list[bytes]]


async def send_batches(
    workers: Workers, connection: Connection, user: str | None, start: Callable[[Account], Batches]
) -> None:
    batches: Batches | None = None

    def step(account: Account) -> tuple[list[bytes], bool]:
        nonlocal batches
        batches = batches or start(account)
        try:
            return next(batches), True
        except StopIteration as end:
            return end.value, False

    more = True
    try:
        while more:
            batch, more = await workers.run_as(user, step)
            await connection.send(*batch)
    finally:
        if batches and more:
            with trio.CancelScope(shield=True):
                await workers.run(batches.close)
