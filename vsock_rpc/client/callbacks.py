"""Calling a caller's function, on its event loop or in its own thread."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue

# What a blocked thread is asked to run. None tells it that its call is over.
Inbox = SimpleQueue[Callable[[], None] | None]
caller: ContextVar[Inbox | None] = ContextVar("caller", default=None)


async def call_back(callback: Callable[..., object], *args: object) -> None:
    """A blocking caller's callback runs in its own thread, where it may block or call us."""
    if (inbox := caller.get()) is None:
        if inspect.isawaitable(result := callback(*args)):
            await result
        return
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    inbox.put(partial(_run_callback, done, partial(callback, *args)))
    await asyncio.wrap_future(done)


def _run_callback(done: Future[None], callback: Callable[[], object]) -> None:
    callback()  # If this raises, the portal cancels the task that waits for `done`.
    done.set_result(None)
