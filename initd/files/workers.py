"""Running blocking file work in a thread, under a user's ids."""

from collections.abc import Callable
from typing import TypeVar

import trio

from ..linux import accounts
from ..linux.accounts import Account

T = TypeVar("T")

_threads = trio.CapacityLimiter(16)

# For long loops in a worker, so that a shutdown does not have to wait for them.
check_cancelled = trio.from_thread.check_cancelled


async def run(work: Callable[[], T]) -> T:
    return await trio.to_thread.run_sync(work, limiter=_threads)


async def run_as(user: str | None, work: Callable[[Account], T]) -> T:
    """The kernel checks that user's permissions for all that `work` does."""

    def acting() -> T:
        account = accounts.lookup(user)
        with account.acting(real=False):
            return work(account)

    return await run(acting)
