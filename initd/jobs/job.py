"""One job, from its first instruction until its last process has gone."""

import os
import signal
import time
from collections import OrderedDict
from contextlib import suppress

import trio

from vsock_rpc.wire import jobs as wire
from vsock_rpc.wire.jobs import Command, JobInfo, Outcome

from ..linux import pid_namespace
from ..rpc.resumable import ResumableInput
from ..tasks import Tasks
from . import launch
from .children import Child, Children, Exit
from .groups import Group
from .output import Log
from .stdio import Stdio

KILL_GRACE = 2.0
_MAX_WRITERS = 64
_SMALL_OUTPUT = 4000
_BATCHING_DELAY = 0.01


class Job:
    """After `start` has succeeded, `run` must follow."""

    pid: int
    stdio: Stdio
    _child: Child

    def __init__(
        self, name: str, fingerprint: int, owner: str | None, log: Log, group: Group
    ) -> None:
        self.id = name
        self.fingerprint = fingerprint
        self.owner = owner
        self.service: str | None = None
        self.log = log
        self.outcome: Outcome | None = None
        self.gone = trio.Event()  # No process is left.
        self.input_lock = trio.StrictFIFOLock()
        self._group = group
        self._inputs: OrderedDict[str, ResumableInput] = OrderedDict()
        self._phase = trio.CancelScope()
        self._ending = False
        self._timed_out = False

    async def start(self, command: Command, env: launch.Env, children: Children) -> None:
        self._children = children
        self._timeout = command.timeout
        self._tty = command.tty is not None
        self._title = (command.shell or b" ".join(command.argv))[:1024]

        def spawn() -> int:
            self.stdio = Stdio(command)
            pid, account = launch.launch(command, env, self.stdio, self._group)
            self.pid = pid_namespace.to_job_pid(pid)
            self._user = account.name.decode(errors="replace")
            return pid

        try:
            self._child = await children.spawn(spawn)
        except BaseException:
            if hasattr(self, "stdio"):
                self.stdio.close()
            self._group.remove()
            raise
        self._group.leader = self._child.pid
        self._started = time.time()
        self._started_at = trio.current_time()

    async def run(self, tasks: Tasks) -> None:
        try:
            ended = await self._pump_until_exit(tasks)
            if self._ending:
                await self._pump_until_empty()
            self.outcome = self._outcome(ended)
            if self._group.is_empty():
                self._set_gone()
                await self._drain()
            else:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._wait_for_leftovers)
                    await self._drain()
                    self.log.finish()
                    with trio.CancelScope() as self._phase:
                        if not self.gone.is_set():
                            await self._pump()
                await self._drain()
        finally:
            self.log.finish()
            self.gone.set()
            self.stdio.close()
            await trio.lowlevel.cancel_shielded_checkpoint()  # The reply goes out first.
            self._group.remove()

    async def kill(self, grace: float = KILL_GRACE) -> None:
        """Return once every process has gone, and the outcome is known."""
        if self.gone.is_set():
            return
        self._ending = True
        if grace:
            self._group.signal(signal.SIGTERM)
            if self._tty:
                self._group.signal(signal.SIGHUP)  # An interactive shell ignores TERM.
            self._group.signal(signal.SIGCONT)
            with trio.move_on_after(grace):
                await self.gone.wait()
        if not self.gone.is_set():
            self._group.kill()
            await self.gone.wait()

    def signal(self, number: int) -> None:
        if self._child.exit is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)
        elif not self.gone.is_set():
            self._group.signal(number)

    def input_from(self, writer: str) -> ResumableInput:
        """Each writer counts its own offsets, so that several clients can type into one job."""
        incoming = self._inputs.setdefault(writer, ResumableInput())
        self._inputs.move_to_end(writer)
        if len(self._inputs) > _MAX_WRITERS:
            self._inputs.popitem(last=False)
        return incoming

    def describe(self) -> JobInfo:
        pids = [] if self.gone.is_set() else self._group.pids()
        return JobInfo(
            self.id,
            self.pid,
            self._title,
            self._user,
            self._started,
            detached=self.owner is None,
            tty=self._tty,
            stdin=self.stdio.takes_input,
            output=self.log.end,
            pids=list(map(pid_namespace.to_job_pid, pids)),
            outcome=self.outcome,
            service=self.service,
        )

    async def _pump_until_exit(self, tasks: Tasks) -> Exit:
        if self._child.exit is None:
            self._child.on_exit = lambda: self._phase.cancel()
        deadline = self._started_at + (float("inf") if self._timeout is None else self._timeout)
        while self._child.exit is None:
            with trio.CancelScope(deadline=deadline) as self._phase:
                await self._pump()
            if self._child.exit is None:
                self._timed_out = not self._ending
                self._ending, deadline = True, float("inf")
                tasks.start(self.kill)
        self.stdio.command_ended()
        return self._child.exit

    async def _pump_until_empty(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pump)
            await self._group.wait_empty()
            nursery.cancel_scope.cancel()

    async def _wait_for_leftovers(self) -> None:
        await self._group.wait_empty()
        self._set_gone()
        self._phase.cancel()

    def _set_gone(self) -> None:
        self._children.reap()  # A cgroup reads as empty while its last zombies are still listed.
        self.gone.set()

    async def _pump(self) -> None:
        """Move output to the log until cancelled."""
        while True:
            await self.log.wait_for_room()
            await trio.lowlevel.wait_readable(self.stdio.ready)
            moved = sum(self._move(fd) for fd, _ in self.stdio.ready.poll(0))
            # A pass of this loop costs far more than a line of output, so small writes are left
            # to accumulate. An answer to input is not delayed.
            answered, self.stdio.was_written = self.stdio.was_written, False
            if moved < _SMALL_OUTPUT and not answered:
                await trio.sleep(_BATCHING_DELAY)

    async def _drain(self) -> None:
        """Take what is buffered now, without waiting for the end: a daemon may hold the pipe."""
        for fd in list(self.stdio.outputs):
            left = self.stdio.capacity(fd)
            while left > 0:
                await self.log.wait_for_room()
                if not (count := self._move(fd)):
                    break
                left -= count

    def _move(self, fd: int) -> int:
        kind, room = self.stdio.outputs[fd], self.log.room()
        data = self.stdio.read(fd, room) if room else b""
        if data:
            self.log.append(kind, data)
        return len(data)

    def _outcome(self, ended: Exit) -> Outcome:
        usage = self._group.usage(ended)
        code = os.waitstatus_to_exitcode(ended.status)
        kind, number = (wire.SIGNALLED, -code) if code < 0 else (wire.EXITED, None)
        code = code if number is None else 128 + number
        if self._timed_out:
            kind, code = wire.TIMED_OUT, 124
        elif usage.oom_kills and code == 128 + signal.SIGKILL:  # Also as a shell passes it on.
            kind = wire.OUT_OF_MEMORY
        return Outcome(kind, code, trio.current_time() - self._started_at, number, *usage)
