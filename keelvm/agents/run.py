"""`run_agent`: from a repository and a prompt to a branch for each attempt."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from functools import partial
from typing import Unpack

import anyio

from keelvm_build import architectures, toolbox
from keelvm_build.images import bases
from vsock_rpc import GuestError
from vsock_rpc.internal import helper_tasks, parse_size, run_blocking, uninterrupted

from .. import linux
from ..config.generated import VmOptions
from ..config.kinds import File
from ..errors import (
    AlreadyRunning,
    HostLost,
    NoSuchSandbox,
    NoSuchSnapshot,
    SandboxError,
    require_extra,
)
from ..home.listing import SandboxInfo
from ..hosts.base import Host, explained
from ..repo import outgoing
from ..sandbox import AsyncSandbox
from ..tasks import threaded
from . import access, install, preparing, records, spec
from .planning import Plan
from .records import LABEL, Attempt, Record
from .task import MEMORY, Task
from .worker import Worker

log = logging.getLogger("keelvm")

FAILURES = (SandboxError, GuestError, OSError)

_IS_FULL = "The maximum number of concurrent sandboxes"  # How a server's refusal begins.


def run_agent(
    agent: File,
    prompt: str | None = None,
    *,
    repo: File | None = None,
    name: str | None = None,
    attempts: int | None = None,
    setup: str | None = None,
    setup_allow: Sequence[str] | None = None,
    check: str | None = None,
    branch: str | None = None,
    include: Sequence[str] = (),
    arguments: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    host: str | Host | None = None,
    **options: Unpack[VmOptions],
) -> list[Attempt]:
    """Run a coding agent on private clones of a repository, and return when all have ended.

    Args:
        agent: Its name, NAME@VERSION, or the path of a data file.
        prompt: The task. It may be left out only to go on with a run that was cut short.
        repo: A folder in the repository. By default, the current one.
        name: Keeps the sandbox afterwards. The name of an earlier run goes back to that.
        attempts: How many copies work on the task, each towards a branch of its own.
        setup: A shell command that runs once, before the copies are made.
        setup_allow: The rules that it gets beside `allow`. By default it may download anything.
        check: A shell command that judges each attempt.
        branch: What the branches' names begin with. By default, keelvm/NAME.
        include: Untracked or ignored files to send too.
        arguments: For the agent's own command.
        env: Variables for the agent.

    What fails before the attempts begin raises `SandboxError`. Later failures are each attempt's
    `problem`. After Ctrl-C the sandboxes are stopped, and keep their work.
    """
    task = Task(
        *(agent, prompt, repo, name, attempts, setup, setup_allow, check, branch, include),
        *(arguments, env or {}, host, options),
    )
    with opened(task) as run:
        try:
            run.prepare(len)
            return run_blocking(run.unattended)
        except BaseException:
            run_blocking(run.halt)
            raise


@contextmanager
def opened(
    task: Task,
    *,
    terminal: tuple[int, int] | None = None,
    report: Callable[[Worker, str | None], object] = lambda *_: None,
) -> Iterator["Run"]:
    with explained(), ExitStack() as stack:
        task.check_alone()
        run = Run(task, terminal, report, stack)
        stack.callback(run_blocking, run.disconnect)
        yield run


class Run:
    """A new run, or one that `task.name` goes back to. Making it builds and starts nothing."""

    def __init__(
        self,
        task: Task,
        terminal: tuple[int, int] | None,
        report: Callable[[Worker, str | None], object],
        stack: ExitStack,
    ) -> None:
        self.task, self.terminal, self.agent = task, terminal, spec.load(task.agent)
        given = task.options.get("secrets") or ()
        access.for_agent(self.agent, given, task.env)  # A missing key is named first.
        require_extra(
            "`keelvm agent`", "agent", ["cryptography", "h2", "pyjson5", "rich", "tomli-w"]
        )
        self.plan = plan = Plan(task, self.agent, stack, has_terminal=bool(terminal))
        self.name, self.repository = plan.record.name, plan.repository
        kept = dict.fromkeys(plan.record.secrets)
        both = kept | (dict(given) if isinstance(given, Mapping) else dict.fromkeys(given))
        self.access = access.for_agent(self.agent, both, plan.variables())
        self.workers = [Worker(member, self.agent.spec, report) for member in plan.members]

    def prepare(self, on_output: Callable[[bytes], object]) -> None:
        """Bring a new run to where its attempts begin. After a failure, nothing of it is left."""
        if not self.plan.is_new:
            return
        options = self.task.machine(self.access)
        arch, disks = architectures.choose(options["arch"]), []
        if self.agent.spec.program:
            host, proxy = self.task.host, bool(options.get("host_proxy"))
            disks.append(install.harness(self.agent, arch, host=host, host_proxy=proxy)[0])
        if needs_tools := options.get("image") != bases.DEFAULT.name:
            disks.append(toolbox.harness(arch))
        options["harnesses"] = [*(options.get("harnesses") or ()), *disks]
        options["labels"] = {**(options.get("labels") or {}), LABEL: self.plan.record.id}
        run_blocking(partial(self._prepare, options, needs_tools, on_output))

    async def unattended(self) -> list[Attempt]:
        """Run each attempt that has something to do, as many at once as there is room for."""
        todo = [worker for worker in self.workers if self._has_work(worker)]
        room = anyio.Semaphore(self._capacity(len(todo)))
        async with anyio.create_task_group() as group:
            for worker in todo:
                await room.acquire()
                group.start_soon(self._work, worker, room)
        # One whose sandbox has gone has no answer to a new prompt.
        return [worker.result for worker in (todo if self.task.prompt else self.workers)]

    async def boot(self, worker: Worker) -> AsyncSandbox:
        if worker.box:
            return worker.box
        worker.enter("starting")
        start, record = partial(AsyncSandbox.start, worker.name, host=self.task.host), worker.record
        if info := self.plan.sandboxes.get(worker.name):
            worker.box = await start(exist_ok=True, **await self._options_again(info))
        elif record.snapshot and record.stage == "waiting":
            worker.box = await start(snapshot=record.snapshot, secrets=self.access.secrets)
        else:
            raise NoSuchSandbox(f"sandbox {worker.name!r} has been removed")
        return worker.box

    async def halt(self) -> None:
        """Stop the sandboxes. Their disks keep the work."""
        async with anyio.create_task_group() as group:
            for worker in self.workers:
                group.start_soon(_stop, worker)

    async def disconnect(self) -> None:
        for box in filter(None, (worker.box for worker in self.workers)):
            await box.aclose()

    async def _work(self, worker: Worker, room: anyio.Semaphore) -> None:
        try:
            box = await self._boot_when_room(worker)
            job = await worker.take_turn(box, self.task.prompt, self.access.env, None)
            if job and not worker.record.prompt:
                raise AlreadyRunning(f"{worker.name} has its interface open: join it on a terminal")
            await self._drop_snapshot(worker.record)
            await worker.follow(box, job)
            await worker.finish(box, self.repository)
        except FAILURES as error:
            if not isinstance(error, AlreadyRunning | HostLost):  # In those, its agent works on.
                await _stop(worker)
            worker.fail(error)
        finally:
            room.release()

    async def _boot_when_room(self, worker: Worker) -> AsyncSandbox:
        """Boot, and wait while there is no room.

        Only a server knows how many sandboxes it takes.
        """
        while True:
            busy = [other for other in self.workers if other is not worker and other.is_busy]
            try:
                return await self.boot(worker)
            except SandboxError as error:
                busy = [other for other in busy if other.state != "waiting"]
                if _IS_FULL not in str(error) or not busy:
                    raise
            worker.enter("waiting")
            while all(other.is_busy for other in busy):  # noqa: ASYNC110
                await anyio.sleep(0.5)

    def _capacity(self, wanted: int) -> int:
        if self.task.host_name or wanted <= 1:
            return max(1, wanted)
        known = self.plan.sandboxes.values()
        memory = self.task.options.get("memory") or max((i.memory for i in known), default=MEMORY)
        each = parse_size(memory) if isinstance(memory, str) else memory
        return max(1, sum(info.state == "running" for info in known), linux.free_memory() // each)

    def _has_work(self, worker: Worker) -> bool:
        if len(self.workers) == 1 or worker.record.stage != "done":
            return True
        is_wanted = self.task.prompt or worker.record.has_failed
        return bool(is_wanted) and worker.name in self.plan.sandboxes

    async def _options_again(self, info: SandboxInfo) -> VmOptions:
        """The options to start an earlier sandbox with.

        It keeps its rules, and gains the new ones.
        """
        options = self.task.options | VmOptions(secrets=self.access.secrets)
        has = {rule.partition(",")[0].partition("=")[0] for rule in info.allow}
        new = [rule for host, rule in self.access.rules.items() if host not in has]
        if new := [*new, *(options.pop("allow", None) or ())]:
            async with AsyncSandbox.connect(info.name, stopped_ok=True, host=self.task.host) as box:
                await box.allow(*new)
        options.pop("snapshot", None)
        return options

    async def _prepare(
        self, options: VmOptions, needs_tools: bool, on_output: Callable[[bytes], object]
    ) -> None:
        task, record = self.task, self.plan.record
        if self.plan.stale:
            await self._discard(self.plan.stale)
        record.save()
        box, started = None, anyio.Event()

        async def start() -> None:
            nonlocal box
            name = None if record.attempts else self.name
            box = await AsyncSandbox.start(name, host=task.host, **options)
            started.set()

        try:
            async with AsyncExitStack() as stack:
                async with helper_tasks() as group:
                    group.start_soon(start)
                    cloning = threaded(outgoing.clone(self.repository, task.include))
                    for note in (clone := await stack.enter_async_context(cloning)).notes:
                        log.warning("%s", note)
                    await started.wait()
                assert box
                record.user, record.home = "user", "/home/user"
                if needs_tools:
                    arch = architectures.choose(options["arch"])
                    record.user, record.home = await preparing.provide(box, arch)
                await preparing.furnish(box, record, self.agent.spec, self.access, clone)
            if task.setup:
                kept, extra = options["allow"] or (), task.setup_allow
                await preparing.set_up(
                    box, record, task.setup, kept=kept, extra=extra, on_output=on_output
                )
            if record.snapshot:
                await box.snapshot(record.snapshot)
                await box.stop()
            else:
                self.workers[0].box = box
        except BaseException:
            if box:
                await uninterrupted(box.remove)
            await uninterrupted(partial(self._discard, record))
            raise
        for own in (*self.plan.members, record):
            own.user, own.home, own.workdir = record.user, record.home, record.workdir
            own.stage = "waiting"
            if record.attempts:  # A lone attempt saves its record in a moment.
                own.save()

    async def _discard(self, record: Record) -> None:
        """Remove what is left of a run in which no agent has any work."""
        with suppress(*FAILURES):
            if record.snapshot and record.attempts:
                await AsyncSandbox.remove_snapshot(record.snapshot, host=self.task.host)
            elif self.plan.sandboxes.pop(record.name, None):
                connect = AsyncSandbox.connect(record.name, stopped_ok=True, host=self.task.host)
                await (await connect).remove()
        (record.folder / "run.json").unlink(missing_ok=True)

    async def _drop_snapshot(self, member: Record) -> None:
        """Once every attempt of its run has begun."""
        if member.snapshot and (run := records.load(member.name.rpartition("-")[0])):
            siblings = filter(None, map(records.load, run.attempts))
            if run.id != member.id or all(one.stage != "waiting" for one in siblings):
                with suppress(NoSuchSnapshot):
                    await AsyncSandbox.remove_snapshot(member.snapshot, host=self.task.host)


async def _stop(worker: Worker) -> None:
    if worker.box:
        with suppress(*FAILURES):
            await worker.box.stop()
