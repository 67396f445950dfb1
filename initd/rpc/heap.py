"""Giving free memory back to the kernel once calls have stopped coming."""

import gc

import trio

from ..linux import syscalls
from ..tasks import Tasks

_QUIET_SECONDS = 1.0


def trim() -> None:
    gc.collect()  # A failed call leaves cycles, which hold its buffers.
    syscalls.return_free_memory()


class Trimmer:
    """A call only moves a deadline, and no timer is left once the heap has been trimmed."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._due: float | None = None

    def trim_when_quiet(self) -> None:
        if self._due is None:
            self._tasks.start(self._wait_and_trim)
        self._due = trio.current_time() + _QUIET_SECONDS

    async def _wait_and_trim(self) -> None:
        while self._due is not None and trio.current_time() < self._due:  # noqa: ASYNC110
            await trio.sleep_until(self._due)
        self._due = None
        trim()
