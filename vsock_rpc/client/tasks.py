"""Concurrency helpers that work under both asyncio and trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from typing import Any, Generic, Protocol, TypeVar

import anyio
import sniffio
from anyio.abc import TaskGroup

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


async def in_thread(work: Callable[[], None]) -> None:
    """Run `work` in a thread, and wait for it even if cancelled.

    anyio's `run_sync` promises the same, but asyncio's `Task.cancel` breaks that promise.
    """
    failure: list[BaseException] = []

    async def run() -> None:
        try:
            await anyio.to_thread.run_sync(work)
        except Exception as error:
            failure.append(error)

    async with anyio.create_task_group() as group:  # A group waits for its task in any case.
        group.start_soon(run)
    if failure:
        raise failure[0]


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
