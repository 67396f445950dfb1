"""`run_agent`: from a repository and a prompt to a branch for each attempt."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from functools import partial
from typing import Unpack

import anyio
from msgspec import structs

from keelvm_build import architectures, toolbox
from keelvm_build.images import bases
from vsock_rpc import GuestError
from vsock_rpc.internal import helper_tasks, parse_size, run_blocking, uninterrupted

from .. import linux
from ..config.generated import VmOptions
from ..config.kinds import File
from ..errors import NoSuchSandbox, NoSuchSnapshot, RepoError, SandboxError, require_extra
from ..home.listing import SandboxInfo
from ..hosts.base import Host, explained
from ..repo import outgoing
from ..repo.git import Repository
from ..repo.incoming import branch_problem
from ..sandbox import AsyncSandbox
from ..tasks import threaded
from . import access, install, preparing, records, spec
from .records import Attempt, Record
from .task import Task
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
        self.access = access.for_agent(self.agent, task.options.get("secrets"), task.env)
        require_extra("`keelvm agent`", "agent", ["cryptography", "h2", "json5", "rich", "tomli-w"])
        self.name = task.name or f"{self.agent.name}-{os.urandom(3).hex()}"
        stack.enter_context(records.held(self.name))
        self._existing = run_blocking(self._list) if task.name else {}
        earlier = records.load(self.name)
        self.is_new = not (earlier and self._lives(earlier))
        self.record = self._new() if self.is_new or not earlier else self._again(earlier)
        self.workers = []
        for name in self.record.attempts:
            stack.enter_context(records.held(name))
            own = None if self.is_new else records.load(name)
            self.workers.append(Worker(own or self._member(name), self.agent.spec, report))
        self.workers = self.workers or [Worker(self.record, self.agent.spec, report)]
        self._earlier = earlier
        for worker in self.workers:
            worker.record.arguments = list(task.arguments) or worker.record.arguments
            worker.record.check = task.check or worker.record.check

    def prepare(self, on_output: Callable[[bytes], object]) -> None:
        """Bring a new run to where its attempts begin. After a failure, nothing of it is left."""
        if not self.is_new:
            return
        options = self.task.machine(self.access)
        arch, disks = architectures.choose(options["arch"]), []
        if self.agent.spec.program:
            proxy = bool(options.get("host_proxy"))
            disks.append(
                install.harness(self.agent, arch, host=self.task.host, host_proxy=proxy)[0]
            )
        if needs_tools := options.get("image") != bases.DEFAULT.name:
            disks.append(toolbox.harness(arch))
        options["harnesses"] = [*(options.get("harnesses") or ()), *disks]
        run_blocking(partial(self._prepare, options, needs_tools, on_output))

    async def unattended(self) -> list[Attempt]:
        """Run each attempt that has something to do, as many at once as there is room for."""
        todo = [worker for worker in self.workers if self._has_work(worker)]
        room = anyio.Semaphore(self._capacity(len(todo)))
        async with anyio.create_task_group() as group:
            for worker in todo:
                await room.acquire()
                group.start_soon(self._work, worker, room)
        return [worker.result for worker in self.workers]

    async def boot(self, worker: Worker) -> AsyncSandbox:
        if worker.box:
            return worker.box
        worker.enter("starting")
        start = partial(AsyncSandbox.start, worker.name, host=self.task.host)
        if info := self._existing.get(worker.name) if not self.is_new else None:
            worker.box = await start(exist_ok=True, **await self._options_again(info))
        elif worker.record.snapshot and worker.record.stage == "waiting":
            worker.box = await start(snapshot=worker.record.snapshot, secrets=self.access.secrets)
        else:
            raise NoSuchSandbox(f"sandbox {worker.name!r} has been removed")
        await self._drop_snapshot()
        return worker.box

    async def halt(self) -> None:
        """Stop the sandboxes. Their disks keep the work."""

        async def stop(box: AsyncSandbox) -> None:
            with suppress(*FAILURES):
                await box.stop()

        async with anyio.create_task_group() as group:
            for box in filter(None, (worker.box for worker in self.workers)):
                group.start_soon(stop, box)

    async def disconnect(self) -> None:
        for box in filter(None, (worker.box for worker in self.workers)):
            await box.aclose()

    async def _work(self, worker: Worker, room: anyio.Semaphore) -> None:
        try:
            box = await self._boot_when_room(worker)
            job = await worker.take_turn(box, self.task.prompt, self.access.env, None)
            if job and not worker.record.prompt:
                raise SandboxError(f"{worker.name} has its interface open: join it on a terminal")
            await worker.follow(box, job)
            await worker.finish(box, self.repository)
        except FAILURES as error:
            worker.fail(error)
        finally:
            room.release()

    async def _boot_when_room(self, worker: Worker) -> AsyncSandbox:
        """Only a server knows how many it takes."""
        while True:
            busy = [other for other in self.workers if other is not worker and not other.ended]
            try:
                return await self.boot(worker)
            except SandboxError as error:
                busy = [other for other in busy if other.state != "waiting"]
                if _IS_FULL not in str(error) or not busy:
                    raise
            worker.enter("waiting")
            while not any(other.ended or other.state == "waiting" for other in busy):  # noqa: ASYNC110
                await anyio.sleep(0.5)

    def _capacity(self, wanted: int) -> int:
        if self.task.host_name or wanted <= 1:
            return max(1, wanted)
        memory = self.task.options.get("memory") or "4G"
        each = parse_size(memory) if isinstance(memory, str) else memory
        running = sum(info.state == "running" for info in self._own_sandboxes(self.record))
        return max(1, running, linux.free_memory() // each)

    def _has_work(self, worker: Worker) -> bool:
        if not self.record.attempts or worker.record.stage != "done":
            return True
        return worker.name in self._existing and bool(self.task.prompt or worker.result.exit_code)

    async def _list(self) -> dict[str, SandboxInfo]:
        return {info.name: info for info in await AsyncSandbox.list(host=self.task.host)}

    def _own_sandboxes(self, record: Record) -> list[SandboxInfo]:
        return [self._existing[n] for n in record.attempts or [record.name] if n in self._existing]

    def _lives(self, record: Record) -> bool:
        """Whether there is anything to go back to."""
        if record.host != self.task.host_name:
            raise SandboxError(f"{self.name} is a run on {record.host or 'this machine'}")
        members = filter(None, map(records.load, record.attempts or [record.name]))
        is_due = any(member.snapshot and member.stage == "waiting" for member in members)
        return record.stage != "preparing" and (is_due or bool(self._own_sandboxes(record)))

    def _new(self) -> Record:
        task, count = self.task, self.task.attempts or 1
        self.repository = Repository("." if task.repo is None else task.repo)
        if not task.prompt and (count > 1 or not self.terminal):
            why = "several attempts need one" if count > 1 else "there is no terminal to talk on"
            raise SandboxError(f"give {self.agent.name} a prompt: {why}")
        record = Record(
            name=self.name,
            agent=self.agent.reference,
            repository=str(self.repository.top),
            host=task.host_name,
            branch=task.branch or f"keelvm/{self.name}",
            keep=bool(task.name),
            prompt=task.prompt,
            attempts=[f"{self.name}-{n}" for n in range(1, count + 1)] if count > 1 else [],
            snapshot=f"agent-{os.urandom(6).hex()}" if count > 1 else None,
        )
        for name in record.attempts or [self.name]:
            before = records.load(name)
            if name in self._existing and not (before and before.stage == "preparing"):
                raise SandboxError(f"there is a sandbox named {name!r} already")
            branch = record.branch + name.removeprefix(self.name)
            problem = branch_problem(self.repository, branch)
            if problem and (task.branch or "cannot be" in problem):
                raise RepoError(problem)
        return record

    def _again(self, record: Record) -> Record:
        task = self.task
        if spec.load(record.agent).name != self.agent.name:
            raise SandboxError(f"{self.name} is a run of {record.agent}, not of {self.agent.name}")
        self.repository = Repository(record.repository if task.repo is None else task.repo)
        if task.attempts not in (None, len(record.attempts) or 1):
            raise SandboxError(f"{self.name} has begun, with {len(record.attempts) or 1} attempts")
        if task.setup or task.include:
            log.warning("%s keeps its clone and its set-up as they are", self.name)
        record.branch = task.branch or record.branch
        return record

    def _member(self, name: str) -> Record:
        branch = self.record.branch + name.removeprefix(self.name)
        return structs.replace(self.record, name=name, branch=branch, attempts=[])

    async def _options_again(self, info: SandboxInfo) -> VmOptions:
        """It keeps its rules, and gains those that are new."""
        options = self.task.options | VmOptions(secrets=self.access.secrets)
        has = {rule.partition(",")[0].partition("=")[0] for rule in info.allow}
        new = [rule for host, rule in self.access.rules.items() if host not in has]
        if new := [*new, *(options.pop("allow", None) or ())]:
            async with AsyncSandbox.connect(info.name, stopped_ok=True, host=self.task.host) as box:
                await box.allow(*new)
        options.pop("snapshot", None)
        options["labels"] = info.labels | dict(options.get("labels") or {})
        return options

    async def _prepare(
        self, options: VmOptions, needs_tools: bool, on_output: Callable[[bytes], object]
    ) -> None:
        task, record = self.task, self.record
        if self._earlier and self._earlier.stage == "preparing":
            await self._discard(self._earlier)
        record.save()
        name, box = None if record.attempts else self.name, None

        async def start() -> None:
            nonlocal box
            box = await AsyncSandbox.start(name, host=task.host, **options)
            started.set()

        try:
            async with AsyncExitStack() as stack:
                started = anyio.Event()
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
                top = await preparing.furnish(box, record, self.agent.spec, self.access, clone)
            if task.setup:
                kept, extra = options["allow"] or (), task.setup_allow
                await preparing.set_up(
                    box, record, top, task.setup, kept=kept, extra=extra, on_output=on_output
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
        for own in (*(worker.record for worker in self.workers), record):
            own.user, own.home, own.workdir = record.user, record.home, record.workdir
            own.stage = "waiting"
            if record.attempts:  # A lone attempt saves its record in a moment.
                own.save()

    async def _discard(self, record: Record) -> None:
        """Remove what a run has made before any agent began to work."""
        with suppress(*FAILURES):
            if record.snapshot:
                await AsyncSandbox.remove_snapshot(record.snapshot, host=self.task.host)
            elif self._existing.pop(record.name, None):
                connect = AsyncSandbox.connect(record.name, stopped_ok=True, host=self.task.host)
                await (await connect).remove()
        (record.folder / "run.json").unlink(missing_ok=True)

    async def _drop_snapshot(self) -> None:
        """Once every attempt has its own sandbox."""
        have = (w.box or w.record.stage != "waiting" for w in self.workers)
        if self.record.attempts and self.record.snapshot and all(have):
            with suppress(NoSuchSnapshot):
                await AsyncSandbox.remove_snapshot(self.record.snapshot, host=self.task.host)
