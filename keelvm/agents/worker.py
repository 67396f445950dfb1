"""One attempt in its sandbox: a turn of the agent, and then its branch and its check."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec import structs

from vsock_rpc import AsyncJob, GuestError, NoSuchJob
from vsock_rpc.internal import in_thread

from ..errors import AlreadyRunning, RepoError, SandboxError
from ..repo import calls
from ..repo.git import Repository
from ..repo.incoming import branch_problem
from ..sandbox import AsyncSandbox, handle_of
from . import refusals
from .preparing import STATE, ignore_new_files, note_files, with_own_programs
from .records import Attempt, Record
from .spec import Spec
from .transcript import MAX_SIZE, Transcript

CHECK_TIMEOUT = 3600  # An attempt may have written a loop that never ends.

_POLL = 0.5
_GO_ON = "You were interrupted. See how far you have come, and finish this task:\n\n"


class Worker:
    """`report` is called whenever its `state` changes, and with each thing that the agent says."""

    def __init__(
        self, record: Record, spec: Spec, report: Callable[["Worker", str | None], object]
    ) -> None:
        self.record, self.name = record, record.name
        self.result = record.result or Attempt(name=record.name)
        self.state, self.activity = "done" if record.stage == "done" else "waiting", ""
        self.began: float | None = None
        self.ended: float | None = None
        self.box: AsyncSandbox | None = None
        self._spec, self._report = spec, report

    @property
    def is_busy(self) -> bool:
        return self.state not in ("waiting", "done", "failed")

    def enter(self, state: str) -> None:
        self.state, self.began = state, self.began or time.monotonic()
        self.ended = time.monotonic() if state in ("done", "failed") else None
        self._report(self, None)

    async def take_turn(
        self,
        box: AsyncSandbox,
        prompt: str | None,
        env: Mapping[str, str],
        terminal: tuple[int, int] | None,
    ) -> AsyncJob[bytes] | None:
        """Join the agent if it runs, and otherwise start it. None if only its work is left to take.

        Without a `prompt`, a task that was cut short goes on. Otherwise that opens its interface.
        """
        record, text = self.record, prompt
        if record.stage == "checking":
            await ignore_new_files(box, record)
            if not prompt:
                return None
        if record.stage == "working":
            with suppress(NoSuchJob):
                job = await box.attach(self._job, max_output=0)
                is_running = (await job.info()).outcome is None
                if is_running and prompt:
                    raise AlreadyRunning(f"{self.name} is still at work: join it with no prompt")
                if is_running:
                    return job
            if record.prompt:
                await self._transcript().catch_up(box)
            if not prompt and await self._exit_code(box) is not None:
                return None
        was_cut = record.stage == "working" or (record.has_failed and not terminal)
        if prompt and record.prompt not in (None, prompt) and not record.turn:
            prompt = text = f"{record.prompt}\n\n{prompt}"  # It has not had its first task yet.
        if not prompt and record.prompt and (was_cut or not record.turn):
            prompt, text = record.prompt, _GO_ON * bool(record.turn) + record.prompt
        if not (script := self._spec.unattended if prompt else self._spec.interactive):
            raise SandboxError("this agent has no interface of its own: give it a prompt")
        if not (prompt or terminal):
            raise SandboxError(f"give {self.name} a prompt, or go back to it on a terminal")
        resume = "1" if record.turn and await self._has_conversation(box) else ""
        log = record.folder / "transcript.log"
        record.offset = log.stat().st_size if log.exists() else 0
        record.stage, record.prompt, record.began = "working", prompt, round(time.time(), 3)
        record.turn += 1
        await in_thread(record.save)
        launch = Path(__file__).with_name("launch.sh").read_text()
        words = [self._files, script, text or "", resume, *record.arguments]
        return await box.spawn(
            [
                "sh",
                "-c",
                launch,
                f"keelvm: run the agent: {prompt or 'on a terminal'}"[:1000],
                *words,
            ],
            id=self._job,
            detach=True,
            max_output=0,
            env=env,
            user=record.user,
            workdir=record.workdir,
            tty=False if prompt else terminal or False,
        )

    async def follow(self, box: AsyncSandbox, job: AsyncJob[bytes] | None) -> None:
        """Until an unattended turn has ended."""
        if self.record.stage == "checking":
            return
        self.enter("working")
        transcript, is_over = self._transcript(), False
        while not is_over:
            if job:
                with anyio.move_on_after(_POLL):
                    await job.wait()
            is_over = not job or (await job.info()).outcome is not None
            for text in await transcript.catch_up(box):
                if text != self.activity:
                    self.activity = text
                    self._report(self, text)

    async def finish(self, box: AsyncSandbox, repository: Repository) -> None:
        """Take the work, check it, and remove the sandbox if nothing would be lost with it."""
        record = self.record
        if record.stage != "checking":
            await self._fetch(box, repository)
        if record.check:
            await note_files(box, record)
            record.stage, record.result = "checking", self.result
            await in_thread(record.save)
            self.result.check_passed = await self._check(box, record.check)
        result = self.result
        result.is_kept = record.keep or result.exit_code != 0 or bool(result.left_behind)
        record.stage, record.result = "done", result
        await in_thread(record.save)
        await (box.stop() if result.is_kept else box.remove())
        self.enter("done")

    async def _fetch(self, box: AsyncSandbox, repository: Repository) -> None:
        self.result = result = Attempt(name=self.name, branch=self.result.branch)
        self.enter("fetching")
        with suppress(NoSuchJob):  # What it has left running could still write.
            await (await box.attach(self._job)).kill()
        result.exit_code = await self._exit_code(box)
        result.transcript = await self._keep_transcript(box)
        result.refused = refusals.missing(await handle_of(box).egress_log(self.record.began))
        await self._take_work(box, repository)

    async def _check(self, box: AsyncSandbox, command: str) -> bool:
        self.enter("checking")
        record = self.record
        job = await box.spawn(
            with_own_programs(command),
            user=record.user,
            workdir=record.workdir,
            timeout=CHECK_TIMEOUT,
            max_output=0,
        )
        with (record.folder / "check.log").open("wb", buffering=0) as log:
            async for chunk in job.chunks():
                if log.write(chunk.data) and log.tell() > MAX_SIZE:
                    await job.kill(0)
            done = await job.wait()
            if done.outcome == "timed_out":
                log.write(b"\nkeelvm: the check was ended after an hour\n")
        await ignore_new_files(box, record)
        return done.exit_code == 0

    def fail(self, error: Exception) -> None:
        self.result = structs.replace(self.result, problem=str(error))
        self.enter("failed")

    @property
    def _job(self) -> str:
        return f"agent-{self.record.turn}"

    @property
    def _files(self) -> str:
        return f"{self.record.home}/{STATE}/{self._job}"

    def _transcript(self) -> Transcript:
        target = self.record.folder / "transcript.log"
        return Transcript(f"{self._files}.log", target, self.record.offset, self._spec.shown)

    async def _exit_code(self, box: AsyncSandbox) -> int | None:
        with suppress(OSError, ValueError):
            return int(await box.files.read(f"{self._files}.exit", length=4))
        return None

    async def _has_conversation(self, box: AsyncSandbox) -> bool:
        """An agent that crashed at once has none, and would refuse to resume."""
        if not self._spec.conversations:
            return True
        with suppress(OSError):
            folder = f"{self.record.home}/{self._spec.conversations}"
            return any([entry.type == "file" async for entry in box.files.list(folder, depth=None)])
        return False

    async def _keep_transcript(self, box: AsyncSandbox) -> str | None:
        record = self.record
        if record.prompt:
            return str(record.folder / "transcript.log")
        if self._spec.conversations:
            with suppress(OSError, GuestError):
                source = f"{record.home}/{self._spec.conversations}"
                await box.files.download(
                    source, record.folder / "conversation", expect="dir", max_size="1G"
                )
        return str(folder) if (folder := record.folder / "conversation").exists() else None

    async def _take_work(self, box: AsyncSandbox, repository: Repository) -> None:
        record, result = self.record, self.result
        async with calls.work_of(box.repo, repository) as (received, work):
            result.files, result.added, result.removed = work.files, work.added, work.removed
            result.left_behind = work.left_behind
            if not received:
                result.branch = None
                return
            last = result.branch and await in_thread(partial(repository.commit, result.branch))
            is_same = await in_thread(partial(received.is_same_as, last)) if last else False
            if not is_same:
                result.branch = None
                branch = await in_thread(partial(_free_name, repository, record.branch))
                await in_thread(partial(received.make_branch, repository, branch))
                record.result, result.branch = result, branch
                await in_thread(record.save)


def _free_name(repository: Repository, wanted: str) -> str:
    # With no slash, if a branch is in the way of the whole folder.
    stems = (wanted, wanted.replace("/", "-"))
    for stem in stems:
        for name in (stem, *(f"{stem}.{number}" for number in range(2, 100))):
            if not branch_problem(repository, name):
                return name
    raise RepoError(f"no name like {wanted} is free for a branch")
