"""Concurrency helpers that work under both asyncio and trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

import anyio
import sniffio
from anyio.abc import TaskGroup

R = TypeVar("R")

_THREAD_POLL = 0.005
_asyncio_tasks: set[asyncio.Task[None]] = set()  # The loop itself holds them only weakly.


class Background:
    """A task that belongs to an object, since a client outlives any one task group."""

    def __init__(self, function: Callable[[], Awaitable[None]]) -> None:
        self._scope = anyio.CancelScope()
        self._done = anyio.Event()

        async def run() -> None:
            try:
                with self._scope:
                    await function()
            finally:
                self._done.set()

        if sniffio.current_async_library() == "trio":
            import trio

            trio.lowlevel.spawn_system_task(run)
        else:
            task = asyncio.get_running_loop().create_task(run())
            _asyncio_tasks.add(task)
            task.add_done_callback(_asyncio_tasks.discard)

    async def wait(self) -> None:
        await self._done.wait()

    async def stop(self) -> None:
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._done.wait()


@asynccontextmanager
async def helper_tasks() -> AsyncIterator[TaskGroup]:
    """A task group that ends with its body, and raises the first error as itself."""
    try:
        async with anyio.create_task_group() as group:
            yield group
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


async def uninterrupted(function: Callable[[], Awaitable[R]]) -> R:
    """Run `function` to its end, even if the caller is cancelled before or meanwhile.

    A shielded scope alone would not hold against asyncio's `Task.cancel`. That is raised here
    afterwards, and any other cancel at the caller's next checkpoint.
    """
    outcome: Future[R] = Future()

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            try:
                outcome.set_result(await function())
            except Exception as error:
                outcome.set_exception(error)

    with anyio.CancelScope(shield=True):
        async with helper_tasks() as group:  # A group waits for its task in any case.
            group.start_soon(run)
    if not outcome.done():  # Someone has cancelled all of asyncio's tasks, and so that one too.
        raise asyncio.CancelledError
    return outcome.result()


async def in_thread(work: Callable[[], R]) -> R:
    """Run `work` in a thread. Once it has begun, this waits for it even if cancelled."""
    outcome: Future[R] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        await anyio.to_thread.run_sync(run)
    except asyncio.CancelledError:  # anyio waits for the thread too, but not after `Task.cancel`.
        outcome.cancel()
        while not outcome.done():
            with anyio.CancelScope(shield=True), suppress(asyncio.CancelledError):
                await asyncio.sleep(_THREAD_POLL)
        raise
    return outcome.result()


class _Closable(Protocol):
    async def __aexit__(self, *exc_info: object) -> None: ...


T = TypeVar("T", bound=_Closable)


class Opening(Generic[T]):
    """Something that is being opened. Nothing happens until it is used, which it can be once.

    `await` gives the object, which you then close. `async with` closes it for you.
    """

    def __init__(self, opening: Coroutine[Any, Any, T]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, T]:
        return self._opening.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *exc_info: object) -> None:
        await self._opened.__aexit__(*exc_info)
