"""Steps of the network's set-up that a job can make fail, and that are tried until they succeed."""

from collections.abc import Callable
from contextlib import suppress

import trio

from .. import console, threads
from ..tasks import Tasks

_RETRY_SECONDS = 2.0  # The kernel has no event for a disk that has room, or a port that is free.

Step = Callable[[], object]


class Steps:
    """Set-up steps that run in a thread. Each replaces an unfinished one of the same subject."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._unfinished: dict[str, Step] = {}
        self._lock = trio.Lock()
        self._retrying = False

    async def require(self, subject: str, step: Step) -> None:
        """Run it once. If it raises, whatever was unfinished stays so."""
        async with self._lock:
            await trio.to_thread.run_sync(step)
            self._unfinished.pop(subject, None)

    async def ensure(self, subject: str, step: Step) -> None:
        """Run it now and, if that fails, again later."""
        try:
            await self.require(subject, step)
        except OSError as error:
            console.log(f"cannot set up {subject} yet: {error}")
            self._unfinished[subject] = step
            if not self._retrying:
                self._retrying = True
                self._tasks.start(self._keep_retrying)

    async def retry(self) -> None:
        for subject in list(self._unfinished):
            await threads.to_loop()
            async with self._lock:
                if step := self._unfinished.get(subject):
                    with suppress(OSError):
                        await trio.to_thread.run_sync(step)
                        del self._unfinished[subject]
                        console.log(f"{subject} is set up")

    async def _keep_retrying(self) -> None:
        while self._unfinished:
            await trio.sleep(_RETRY_SECONDS)
            await self.retry()
        self._retrying = False
