"""Sending what blocking code produces, a batch of frames at a time."""

from collections.abc import Callable, Generator

import trio

from ...linux.accounts import Account
from ...rpc.connection import Connection, Parts
from .. import workers

Batches = Generator[list[bytes], None, None]

_BATCHES_PER_THREAD_RUN = 32  # Then the thread goes to whoever has been waiting for one.


async def send_batches(
    connection: Connection, user: str | None, start: Callable[[Account], Batches]
) -> None:
    batches: Batches | None = None
    unsent: Parts = []

    def send_some(account: Account) -> bool:
        nonlocal batches
        batches = batches or start(account)
        for _ in range(_BATCHES_PER_THREAD_RUN):
            if (batch := next(batches, None)) is None:
                return False
            unsent.extend(batch)
            connection.send_in_thread(unsent)
            if unsent:
                break
        return True

    more = True
    try:
        while more:
            more = await workers.run_as(user, send_some)
            await connection.send(*unsent)
            unsent.clear()
    finally:
        if batches and more:
            with trio.CancelScope(shield=True):
                await workers.run(batches.close)
