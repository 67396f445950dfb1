"""One job, from its first instruction until its last process has gone."""

import os
import signal
import time
from contextlib import suppress

import trio

from vsock_rpc.wire import jobs as wire
from vsock_rpc.wire.jobs import JobInfo, Outcome, Start

from .. import threads
from ..linux import pid_namespace
from ..rpc.ledger import InFlight
from ..rpc.resumable import ResumableInput
from ..tasks import helper_tasks
from . import launch
from .batching import Batching
from .children import Child, Children
from .groups import Group
from .journal import Journal
from .output import Log
from .stdio import Stdio

KILL_GRACE = 2.0
_MAX_WRITERS = 64
_BRIEF_SECONDS = 0.1


class Job:
    """After `start` has succeeded, `run` must follow, before any task can wait for the job."""

    pid: int
    _child: Child

    def __init__(
        self,
        call: Start,
        fingerprint: int,
        log: Log,
        group: Group,
        children: Children,
        journal: Journal,
        batching: Batching,
    ) -> None:
        self.id = call.id
        self.fingerprint = fingerprint
        self.owner = call.owner
        self.service: str | None = None
        self.log = log
        self.stdio = Stdio(call.command)
        self.outcome: Outcome | None = None
        self.gone = trio.Event()  # No process is left.
        self.writing = InFlight()  # It has our id while a call writes to the input.
        self._group = group
        self._children = children
        self._timeout = float("inf") if call.command.timeout is None else call.command.timeout
        self._title = _title(call.command)
        self._journal = journal
        self._batching = batching
        self._inputs: dict[str, ResumableInput] = {}  # Least recently used first.
        self._ending = False
        self._timed_out = False

    async def start(self, call: Start, env: launch.Env) -> None:
        def spawn() -> int:
            pid, account = launch.launch(call.command, env, self.stdio, self._group.fd)
            self.pid = pid_namespace.to_job_pid(pid)
            self._user = account.name.decode(errors="replace")
            return pid

        try:
            self._child = await self._children.spawn(spawn)
        except BaseException:
            self.stdio.close()
            self._group.remove()
            raise
        self._group.leader = self._child.pid
        self._started, self._started_at = time.time(), time.monotonic()
        if call.follow and threads.may_block() and not self.stdio.takes_input:
            # If the command ends by then, this thread can do all of `run`.
            output, seconds = self.stdio.ready.fileno(), min(_BRIEF_SECONDS, self._timeout)
            await threads.run(lambda: self._child.wait_in_thread(output, seconds))
            self._children.reap()
        if self._child.exit is None:
            self._journal.add(self.describe(with_pids=False))

    async def run(self) -> None:
        try:
            if self._child.exit is None or not self._group.is_empty():
                await self._pump_until_empty()
                self._children.reap()  # A cgroup reads as empty while it still has zombies.
            self.stdio.command_ended()
            self._note_outcome()
            self.gone.set()
            await self._drain()
        finally:
            self.log.finish()
            self.gone.set()
            self.stdio.close()
            self._group.remove()

    async def kill(self, grace: float = KILL_GRACE) -> None:
        """Return once every process has gone, and the outcome is known."""
        if self.gone.is_set():
            return
        self._ending = True
        if grace:
            self._group.signal(signal.SIGTERM)
            if self.stdio.tty:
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
        incoming = self._inputs[writer] = self._inputs.pop(writer, ResumableInput())
        if len(self._inputs) > _MAX_WRITERS:
            del self._inputs[next(iter(self._inputs))]
        return incoming

    def describe(self, *, with_pids: bool = True) -> JobInfo:
        pids = self._group.pids() if with_pids and not self.gone.is_set() else []
        return JobInfo(
            self.id,
            self.pid,
            self._title,
            self._user,
            self._started,
            detached=self.owner is None,
            tty=bool(self.stdio.tty),
            stdin=self.stdio.takes_input,
            output=self.log.end,
            pids=list(map(pid_namespace.to_job_pid, pids)),
            outcome=self.outcome,
            service=self.service,
        )

    async def _pump_until_empty(self) -> None:
        await threads.to_loop()
        async with helper_tasks() as helpers:
            helpers.start_soon(self._pump)
            with trio.move_on_after(max(0, self._started_at + self._timeout - time.monotonic())):
                await self._child.wait()
            if self._child.exit is None:
                self._timed_out, self._ending = not self._ending, True
                helpers.start_soon(self.kill)
                await self._child.wait()
            self.stdio.command_ended()
            # The result does not wait for what the command left running.
            if not self._ending and not self._group.is_empty():
                self._note_outcome()
                helpers.start_soon(self._drain)
            await self._group.wait_empty()

    async def _pump(self) -> None:
        """Move output to the log until cancelled."""
        while True:
            await self.log.wait_for_room()
            await trio.lowlevel.wait_readable(self.stdio.ready)
            moved = sum(self._move(fd) for fd, _ in self.stdio.ready.poll(0))
            await self._batching.after_output(moved)

    async def _drain(self) -> None:
        """Take what is buffered now, without waiting for the end: a daemon may hold the pipe."""
        for fd, left in self.stdio.capacities().items():
            while left > 0:
                await self.log.wait_for_room()
                if not (count := self._move(fd)):
                    break
                left -= count
        self.log.finish()

    def _move(self, fd: int) -> int:
        kind, room = self.stdio.outputs.get(fd), self.log.room()
        if not (kind and room and (data := self.stdio.read(fd, room))):
            return 0
        self.log.append(kind, data)
        return len(data)

    def _note_outcome(self) -> None:
        if self.outcome or not self._child.exit:
            return
        usage = self._group.usage(self._child.exit)
        code = os.waitstatus_to_exitcode(self._child.exit.status)
        kind, number = (wire.SIGNALLED, -code) if code < 0 else (wire.EXITED, None)
        code = code if number is None else 128 + number
        if self._timed_out:
            kind, code = wire.TIMED_OUT, 124
        elif usage.oom_kills and code == 128 + signal.SIGKILL:  # Also as a shell passes it on.
            kind = wire.OUT_OF_MEMORY
        self.outcome = Outcome(kind, code, time.monotonic() - self._started_at, number, *usage)
        self._journal.add(self.describe(with_pids=False))


def _title(command: wire.Command) -> bytes:
    """A script of the host's own goes by its $0, as in `sh -c SCRIPT "keelvm: start the agent"`."""
    if (name := b"".join(command.argv[3:4])).startswith(b"keelvm: "):
        return name[: wire.MAX_TITLE]
    return (command.shell or b" ".join(command.argv))[: wire.MAX_TITLE]
