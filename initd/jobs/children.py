"""The one place that spawns and reaps. Nothing else may wait for a child."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from ..linux import pid_namespace

NAME = b"keelvm-init"  # PID 1's, which a child has until its exec.


class Exit(NamedTuple):
    status: int
    usage: resource.struct_rusage


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit: Exit | None = None
        self.on_exit: Callable[[], None] | None = None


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
            child = Child(await trio.to_thread.run_sync(claim_and_launch, limiter=self._spawns))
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
                # Dropped as it is called: a cycle with its job would wait long for the collector.
                notify, child.on_exit = child.on_exit, None
                if notify:
                    notify()
            else:
                for unclaimed in list(self._unclaimed.values()):  # Threads add to it.
                    unclaimed[pid] = Exit(status, usage)


def _continue_if_before_exec(pid: int) -> None:
    """A child that is stopped before its exec would hold its spawning thread for ever."""
    with suppress(OSError):
        if pid_namespace.read_proc_file(pid, "comm") == NAME + b"\n":
            os.kill(pid, signal.SIGCONT)
