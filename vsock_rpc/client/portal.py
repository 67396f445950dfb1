"""Running the async client for blocking callers, on one event loop in a background thread."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

T = TypeVar("T")

_Inbox = SimpleQueue[Callable[[], None] | None]
_caller: ContextVar[_Inbox | None] = ContextVar("caller", default=None)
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


def call(function: Callable[[], Awaitable[T]]) -> T:
    """Block until `function` is done. Ctrl-C cancels it, and waits for it to clean up."""
    inbox: _Inbox = SimpleQueue()
    scope: anyio.CancelScope | None = None
    interrupted = False

    async def run() -> Any:
        nonlocal scope
        _caller.set(inbox)
        with anyio.CancelScope() as scope:
            if not interrupted:
                return await function()
        return None

    future = asyncio.run_coroutine_threadsafe(run(), _loop())
    try:
        future.add_done_callback(lambda _: inbox.put(None))
        while errand := inbox.get():
            errand()
    except BaseException:
        interrupted = True
        _loop().call_soon_threadsafe(lambda: scope.cancel() if scope else None)
        future.exception()
        raise
    result: T = future.result()
    return result


async def call_back(callback: Callable[..., object], *args: object) -> None:
    """A blocking caller's callback runs in its own thread, where it may block or call us."""
    if (inbox := _caller.get()) is None:
        if inspect.isawaitable(result := callback(*args)):
            await result
        return
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()
    inbox.put(partial(_run_errand, done, partial(callback, *args)))
    await asyncio.wrap_future(done)


def _run_errand(done: Future[None], errand: Callable[[], object]) -> None:
    errand()  # If this raises, `call` cancels the task that waits for `done`.
    done.set_result(None)
