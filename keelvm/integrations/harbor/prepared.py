"""Setting a task up once in a run, so that each of its trials begins as a copy of that."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from keelvm import AsyncSandbox, NoSuchSnapshot
from keelvm.compose.services import Service

from .. import leftovers

Started = tuple[AsyncSandbox, dict[str, Service]]


class _Task:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.starting = 0
        self.snapshot: str | None = None
        self.services: dict[str, Service] = {}


_tasks: OrderedDict[tuple[str | None, str], _Task] = OrderedDict()  # The last used is last.


async def start(
    key: str, host: str | None, kept: int, set_up: Callable[[], Awaitable[Started]]
) -> Started:
    """A throwaway sandbox. The snapshots of up to `kept` tasks stay until this process ends."""
    task = _tasks.setdefault((host, key), _Task())
    _tasks.move_to_end((host, key))
    task.starting += 1
    try:
        async with task.lock:
            box = None if task.snapshot else await _set_up(task, host, kept, set_up)
        if not box:
            box = await AsyncSandbox.start(snapshot=task.snapshot, host=leftovers.find_host(host))
            leftovers.note(host, "sandbox", box.name, is_there=True)
        return box, task.services
    finally:
        task.starting -= 1


async def stop(box: AsyncSandbox, host: str | None) -> None:
    await box.remove()
    leftovers.note(host, "sandbox", box.name, is_there=False)


async def _set_up(
    task: _Task, host: str | None, kept: int, set_up: Callable[[], Awaitable[Started]]
) -> AsyncSandbox:
    await _drop_oldest(kept)
    box, task.services = await set_up()
    leftovers.note(host, "sandbox", box.name, is_there=True)
    try:
        if kept:
            leftovers.note(host, "snapshot", name := f"harbor-{os.urandom(6).hex()}", is_there=True)
            task.snapshot = await box.snapshot(name)
    except BaseException:
        await asyncio.shield(stop(box, host))
        raise
    return box


async def _drop_oldest(kept: int) -> None:
    idle = [key for key, task in _tasks.items() if not task.starting]
    dropped = [(key[0], _tasks.pop(key)) for key in idle[: max(0, len(_tasks) - kept)]]
    for host, task in dropped:
        if task.snapshot:
            with suppress(NoSuchSnapshot):
                await AsyncSandbox.remove_snapshot(task.snapshot, host=leftovers.find_host(host))
            leftovers.note(host, "snapshot", task.snapshot, is_there=False)
