"""E2B's processes, as jobs."""

import os
import signal
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import anyio
from msgspec import Meta

from vsock_rpc import AsyncGuest, AsyncJob, GuestError, JobInfo, Result
from vsock_rpc.internal import helper_tasks

from ...errors import ApiError
from ..http.web import Json, Message, Stream

KEEPALIVE: Json = {"event": {"keepalive": {}}}
STALL = 60  # Seconds that a client may leave output unread before its process is detached.
_PREFIX = "e2b-"
_REMEMBERED = 1024


class Config(Message):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Size(Message):
    cols: int = 80
    rows: int = 24


class Pty(Message):
    size: Size | None = None


class Start(Message):
    process: Config
    pty: Pty | None = None
    tag: Annotated[str, Meta(max_length=1024)] | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Processes:
    """A sandbox's processes. The guest tracks which are running, and this how each was started."""

    def __init__(self, box: AsyncGuest) -> None:
        self._box = box
        self.starts: OrderedDict[str, Start] = OrderedDict()  # By job.
        self._handles: OrderedDict[int, AsyncJob] = OrderedDict()  # By pid, for input.

    async def start(
        self,
        call: Start,
        user: str | None,
        env: Mapping[str, str],
        timeout: float | None,
        stream: Stream,
    ) -> None:
        """Start a process and stream all its output. If the client leaves, detach the job."""
        config, size = call.process, call.pty and (call.pty.size or Size())
        cwd = config.cwd and (config.cwd if config.cwd[0] in "/~" else f"~/{config.cwd}")
        try:
            with anyio.CancelScope(shield=True):  # A client that leaves now must not kill it.
                job = await self._box.spawn(
                    [config.cmd, *config.args],
                    id=_PREFIX + os.urandom(6).hex(),
                    env=_without_builders({**env, **config.envs}),
                    workdir=cwd or None,
                    user=user,
                    stdin=call.stdin and not size,
                    tty=(size.rows, size.cols) if size else False,
                    timeout=timeout,
                    max_output=0,
                )
        except OSError as error:
            problem = "The cwd" if getattr(error, "operation", "") == "chdir" else "The program"
            raise ApiError(400, f"{problem} {error.filename!r}: {error.strerror}") from None
        self.starts[job.id] = call
        self._handles.pop(job.pid, None)
        _trim(self.starts)
        try:
            await _relay(job, stream, is_pty=bool(size))
        except BaseException:
            with anyio.move_on_after(5, shield=True), suppress(GuestError, OSError):
                await job.detach()
            raise
        self.starts.pop(job.id, None)

    async def connect(self, selector: Selector, stream: Stream) -> None:
        """Stream a process's new output. The job is detached, so no reader can block another."""
        info = await self.find(selector, finished_too=True)
        job = await self._box.attach(info.id, replay=False, max_output=0)
        if not info.outcome:
            await job.detach()
        await _relay(job, stream, is_pty=info.tty)

    async def find(self, selector: Selector, *, finished_too: bool = False) -> JobInfo:
        for info in reversed(await self._e2b_jobs()):
            start = self.starts.get(info.id)
            tagged = selector.tag is not None and start and start.tag == selector.tag
            if (tagged or info.pid == selector.pid) and (finished_too or info.pids):
                return info
        raise ApiError(404, f"No process has the pid or tag {selector.pid or selector.tag}")

    async def handle(self, selector: Selector) -> AsyncJob:
        """The process's job handle. It is cached, so that a keystroke costs only one call."""
        if not (job := self._handles.get(selector.pid or 0)):
            job = await self._box.attach((await self.find(selector)).id, replay=False)
            self._handles[job.pid] = job
            _trim(self._handles)
        return job

    async def write(self, selector: Selector, data: bytes | None) -> None:
        """Write to the process's input, or close it if `data` is None."""
        job = await self.handle(selector)
        try:
            await (job.stdin.close() if data is None else job.stdin.write(data))
        except BrokenPipeError:
            await self.find(selector)
            raise ApiError(400, "The process takes no input: start it with stdin=True") from None

    async def signal(self, selector: Selector, name: str) -> None:
        job = await self._box.attach((await self.find(selector)).id, replay=False)
        await (job.kill(grace=0) if name == "SIGNAL_SIGKILL" else job.signal(signal.SIGTERM))

    async def describe(self) -> list[Json]:
        found = []
        for info in await self._e2b_jobs():
            if not info.outcome:
                words = info.command.decode(errors="replace").split(" ", 3)  # After a restart.
                start = self.starts.get(info.id) or Start(Config(words[0], words[1:]))
                found.append({"pid": info.pid, "config": start.process, "tag": start.tag})
        return found

    async def detach_all(self) -> None:
        for info in await self._e2b_jobs():
            if not info.detached and not info.outcome:
                await (await self._box.attach(info.id)).detach()

    def forget_handles(self) -> None:
        self._handles.clear()

    async def _e2b_jobs(self) -> list[JobInfo]:
        return [info for info in await self._box.jobs() if info.id.startswith(_PREFIX)]


async def _relay(job: AsyncJob, stream: Stream, *, is_pty: bool) -> None:
    sending_since, reported = float("inf"), 0

    async def detach_if_stalled() -> None:
        while True:
            await anyio.sleep(STALL / 4)
            if anyio.current_time() - sending_since > STALL:
                await job.detach()
                return

    async def send(name: str, data: bytes) -> None:
        await stream.send({"event": {"data": {"pty" if is_pty else name: data}}})

    async def report_missed(missed: int) -> None:
        nonlocal reported
        if missed:
            reported += missed
            await send("stderr", b"\nkeelvm: %d bytes were not read in time\n" % missed)

    await stream.send({"event": {"start": {"pid": job.pid}}})
    async with helper_tasks() as group, job.chunks() as chunks:
        group.start_soon(detach_if_stalled)
        async for chunk in chunks:
            sending_since = anyio.current_time()
            await report_missed(chunk.missed)
            await send(chunk.stream, chunk.data)
            sending_since = float("inf")
    await report_missed((result := await job.wait()).missed - reported)
    await stream.send({"event": {"end": _end(result)}})


def _without_builders(env: Mapping[str, str]) -> dict[str, str]:
    """Harbor notes a build's environment for its commands, with paths that only a build has."""
    return {name: value for name, value in env.items() if not value.startswith("/dev/trust/")}


def _end(result: Result) -> Json:
    if result.outcome == "timed_out":
        raise ApiError(504, "The process was killed at its timeout")
    if result.signal is None:
        status = f"exit status {result.exit_code}"
        error = status if result.exit_code else None
        return {"exitCode": result.exit_code, "exited": True, "status": status, "error": error}
    cause = " (out of memory)" * (result.outcome == "out_of_memory")
    status = f"signal: {(signal.strsignal(result.signal) or '').lower()}{cause}"
    return {"exitCode": -1, "exited": False, "status": status, "error": status}


def _trim(recent: OrderedDict[Any, Any]) -> None:
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
