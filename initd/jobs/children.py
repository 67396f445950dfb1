"""The one place that spawns and reaps. Nothing else may wait for a child."""

import os
import resource
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from .. import threads
from ..linux import pid_namespace

NAME = b"keelvm-init"  # PID 1's, which a child has until its exec.
_AFTER_OUTPUT_MS = 10


class Exit(NamedTuple):
    status: int
    usage: resource.struct_rusage


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit: Exit | None = None
        self.ended = threads.Waiters()

    async def wait(self) -> None:
        while self.exit is None:
            await self.ended.wait()

    def wait_in_thread(self, output: int, seconds: float) -> None:
        """Leave it to be reaped. Once `output` is readable, wait only a moment longer."""
        with suppress(OSError):
            poll = select.poll()
            poll.register(process := os.pidfd_open(self.pid), select.POLLIN)
            poll.register(output, select.POLLIN)
            if poll.poll(seconds * 1000):
                poll.unregister(output)
                poll.poll(_AFTER_OUTPUT_MS)
            os.close(process)


class Children:
    def __init__(self) -> None:
        self._waiting: dict[int, Child] = {}
        # A fast child can be reaped before its spawning thread has returned the pid, so each
        # spawn under way collects the exits that no one has claimed.
        self._unclaimed: dict[object, dict[int, Exit]] = {}
        # Spawning blocks until exec, which a slow disk or a tight CPU limit can delay.
        self._spawns = trio.CapacityLimiter(8)

    async def spawn(self, launch: Callable[[], int]) -> Child:
        """Call `launch`, which returns a pid, in a thread."""
        unclaimed: dict[int, Exit] = {}

        def claim_and_launch() -> int:
            self._unclaimed[launch] = unclaimed
            return launch()

        try:
            child = Child(await threads.run(claim_and_launch, self._spawns))
        finally:
            self._unclaimed.pop(launch, None)
        child.exit = unclaimed.get(child.pid)
        if child.exit is None:
            self._waiting[child.pid] = child
        return child

    def reap(self) -> bool:
        """Collect every child that has ended. Returns whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if os.WIFSTOPPED(status):
                _continue_if_before_exec(pid)
            elif child := self._waiting.pop(pid, None):
                child.exit = Exit(status, usage)
                child.ended.wake()
            else:
                for unclaimed in list(self._unclaimed.values()):  # Threads add to it.
                    unclaimed[pid] = Exit(status, usage)


def _continue_if_before_exec(pid: int) -> None:
    """A child that is stopped before its exec would hold its spawning thread for ever."""
    with suppress(OSError):
        if pid_namespace.read_proc_file(pid, "comm") == NAME + b"\n":
            os.kill(pid, signal.SIGCONT)
