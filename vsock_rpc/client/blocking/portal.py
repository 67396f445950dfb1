"""Running the async client for blocking callers, on one event loop in a background thread."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

from ..callbacks import Inbox, caller
from ..streams import AsyncStream

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By pid: a fork does not inherit the thread.
_tasks: set[asyncio.Task[Any] | None] = set()  # The loop itself holds them only weakly.
_lock = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        with _lock:
            if os.getpid() not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="vsock_rpc", daemon=True).start()
                _loops[os.getpid()] = loop
    return _loops[os.getpid()]


def run_blocking(function: Callable[[], Awaitable[T]]) -> T:
    """Block until `function` is done. Ctrl-C cancels it, and waits for it to clean up."""
    inbox: Inbox = SimpleQueue()
    results: list[T] = []
    errors: list[BaseException] = []
    scope: anyio.CancelScope | None = None
    interrupted = ended = False

    # Not `run_coroutine_threadsafe`, whose two futures take longer than a short call's own work.
    async def run() -> None:
        nonlocal scope, ended
        caller.set(inbox)
        _tasks.add(task := asyncio.current_task())
        try:
            with anyio.CancelScope() as scope:
                if not interrupted:
                    results.append(await function())
        except BaseException as error:
            errors.append(error)
        _tasks.remove(task)
        ended = True
        inbox.put(None)

    loop = _loop()
    loop.call_soon_threadsafe(loop.create_task, run())
    try:
        while callback := inbox.get():
            callback()
    except BaseException:
        interrupted = True
        loop.call_soon_threadsafe(lambda: scope.cancel() if scope else None)
        while not ended:
            inbox.get()
        raise
    if errors:
        raise errors.pop()  # Or its traceback would lead back to it.
    return results.pop()


def run_on_loop(function: Callable[[], T]) -> T:
    """Call a function that does not wait, but makes objects that belong to the event loop."""

    async def run() -> T:
        return function()

    return run_blocking(run)


def next_item(stream: AsyncStream[T]) -> T:
    """`next` for a blocking caller. Items that have arrived need no trip to the loop's thread."""
    while True:
        ended = stream._ended
        try:
            return stream._items.popleft()
        except IndexError:
            if ended:
                raise StopIteration from None
        run_blocking(stream._fill)
