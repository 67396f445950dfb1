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
    scope: anyio.CancelScope | None = None
    interrupted = False

    async def run() -> Any:
        nonlocal scope
        caller.set(inbox)
        with anyio.CancelScope() as scope:
            if not interrupted:
                return await function()
        return None

    future = asyncio.run_coroutine_threadsafe(run(), _loop())
    try:
        future.add_done_callback(lambda _: inbox.put(None))
        while callback := inbox.get():
            callback()
    except BaseException:
        interrupted = True
        _loop().call_soon_threadsafe(lambda: scope.cancel() if scope else None)
        future.exception()
        raise
    result: T = future.result()
    return result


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
