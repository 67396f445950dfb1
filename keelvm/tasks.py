"""Using locks and files from an event loop, without blocking it."""

import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio

from vsock_rpc.internal import in_thread, uninterrupted

T = TypeVar("T")

_POLL = 0.05


def cpus() -> int:
    """How many this process may use. A remote host's client may not be on Linux."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@asynccontextmanager
async def threaded(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave `manager` in worker threads. No cancel can skip the leaving."""
    stack = ExitStack()
    try:
        yield await in_thread(lambda: stack.enter_context(manager))
    except BaseException as error:
        leave = partial(stack.__exit__, type(error), error, error.__traceback__)
        await uninterrupted(lambda: in_thread(leave))
        raise
    await uninterrupted(lambda: in_thread(stack.close))


@asynccontextmanager
async def polled_lock(path: Path, mode: int = fcntl.LOCK_EX) -> AsyncIterator[None]:
    """Hold an flock on `path`. The wait for it may be long, so it can be cancelled."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, mode | fcntl.LOCK_NB)
                break
            await anyio.sleep(_POLL)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork of this process may hold a copy of `fd`.
        os.close(fd)
