"""Sending what blocking code produces, a batch of frames at a time."""

from collections.abc import Callable, Generator

from ... import threads
from ...linux.accounts import Account, run_as
from ...rpc.connection import Connection

Batches = Generator[list[bytes], None, None]

_BATCHES_PER_THREAD_RUN = 32  # Then the thread goes to whoever has been waiting for one.


async def send_batches(
    connection: Connection, user: str | None, start: Callable[[Account], Batches]
) -> None:
    """A small remainder is left for the next `send`."""
    batches: Batches | None = None

    def send_some(account: Account) -> bool:
        nonlocal batches
        batches = batches or start(account)
        for count, batch in enumerate(batches, 1):
            if not connection.send_in_thread(batch) or count == _BATCHES_PER_THREAD_RUN:
                return True
        return False

    try:
        while await run_as(user, send_some):
            await connection.send()
    except Exception:
        if batches:
            await threads.run(batches.close)
        raise
