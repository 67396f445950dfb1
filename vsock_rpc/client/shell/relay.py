"""A client's relay: the job that takes a command's text in, and brings its output back."""

import re
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, Self

import anyio

from ...wire.errors import GuestError, GuestRebooted, NoSuchJob, ProtocolError, Unsupported
from ...wire.jobs import Output, Start
from ..jobs import commands
from ..jobs.commands import JobOptions
from ..jobs.handle import AsyncJob
from ..jobs.output import Chunks
from ..jobs.results import Capture, Chunk, StreamName
from ..transport.link import new_id
from .jobs import ShellJob
from .scripts import RUN_SCRIPT, script

Deliver = Callable[[StreamName, bytes], Awaitable[None]]

_END = re.compile(rb" (finished|abandoned|ended) (\d{1,3}) ([01]) (\d{1,15})\n")
_MAX_END = 64
_TICKS_PER_SECOND = 100
_DRAIN_POLLS = 100
_SLACK = 8 << 10  # Half of what the guest always keeps for a job.


class End(NamedTuple):
    """What the shell says of a command that is over."""

    exit_code: int
    abandoned: bool = False
    shell_ended: bool = False
    left_writers: bool = True
    cpu_time: float = 0.0
    signal: int | None = None


class UntilEnd:
    """Splits one stream into a command's output, and the line that marks its end."""

    def __init__(self, token: str) -> None:
        # The first byte is in no UTF-8, so text is never held back as a possible start of this.
        self._mark = b"\xff" + token.encode()
        self.held = b""
        self.end: End | None = None

    def feed(self, data: bytes) -> bytes:
        """Return what is now known to be the command's."""
        if self.end:
            return b""
        data = self.held + data
        if (at := data.find(self._mark)) < 0:
            at = data.rfind(b"\xff", -len(self._mark))
            at = at if at >= 0 and self._mark.startswith(data[at:]) else len(data)
        elif match := _END.match(data, at + len(self._mark)):
            how, code, writers, ticks = match.groups()
            cpu_time = int(ticks) / _TICKS_PER_SECOND
            self.end = End(
                int(code), how == b"abandoned", how == b"ended", writers == b"1", cpu_time
            )
        elif len(data) - at > len(self._mark) + _MAX_END:
            raise ProtocolError("the shell marked a command's end wrongly")
        self.held = b"" if self.end else data[at:]
        return data[:at]


class Relay:
    def __init__(self, job: AsyncJob) -> None:
        self.job = job

    @classmethod
    async def start(cls, shell: ShellJob) -> Self:
        """Start a relay as the shell's user, since only then may each open the other's pipes."""
        env = {"KEELVM_SCRIPT": script("relay"), "KEELVM_SHELL_PID": str(shell.job.pid)}
        options = JobOptions(env=env | {"BASH_ENV": ""}, user=shell.user, workdir="/")
        command = commands.build(RUN_SCRIPT, options, stdin=True)
        call = Start(command, shell.link.owner, follow=True, id=new_id())
        relay = cls(await commands.start(shell.link, call, text=False, max_output=0))
        relay.job._output.slack = _SLACK
        said = Capture(1000)
        try:
            async for chunk in relay.job.chunks():
                if chunk.stream == "stdout":
                    return relay
                said.add(chunk.data)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(GuestError, OSError):
                await relay.job.kill(0)
            raise
        outcomes = [(await job.info()).outcome for job in (relay.job, shell.job)]
        if any(outcome and outcome.exit_code == 127 for outcome in outcomes):
            raise Unsupported("a shell needs bash and cat, and the guest lacks one of them")
        raise GuestError(f"the shell cannot be reached: {said.value(text=True)!s}".strip())

    async def has_ended(self) -> bool:
        """Between commands. While its connection is open and quiet, this needs no call."""
        connection = self.job._output.exchange._connection
        if connection and connection.is_reusable():
            return False
        try:
            return (await self.job.info()).outcome is not None
        except (NoSuchJob, GuestRebooted):
            return True

    async def read(self, streams: dict[StreamName, UntilEnd], deliver: Deliver) -> End | None:
        """Deliver a command's output. None means that the relay has ended first."""
        return await _read(self.job.chunks(), streams, deliver)

    async def is_read(self) -> bool:
        """Whether `read` is waiting for output that the guest does not have."""
        output = self.job._output
        return (await self.job.info()).output == output.cursor.offset and output._lock.locked()

    async def read_rest(self, streams: dict[StreamName, UntilEnd], deliver: Deliver) -> None:
        """Deliver what was still in the pipes when the relay ended. Their writers must be gone."""
        job = self.job
        with suppress(NoSuchJob):
            for _ in range(_DRAIN_POLLS):
                if not (await job.info()).pids:
                    break
                await anyio.sleep(0.02)
            rest = Output(job.id, job._output.cursor.offset, follow=False)
            async with Chunks(job._link, rest, max_output=0, boot=job._boot) as chunks:
                await _read(chunks, streams, deliver)
        for name, stream in streams.items():
            await deliver(name, stream.held)

    async def retire(self) -> None:
        """End it. What a command left running can go on writing, into the job's log."""
        self.job._output.exchange.close()
        self.job._output.on_end()
        with suppress(NoSuchJob):
            await self.job.signal(signal.SIGURG)


async def _read(
    chunks: AsyncIterator[Chunk], streams: dict[StreamName, UntilEnd], deliver: Deliver
) -> End | None:
    async for chunk in chunks:
        await deliver(chunk.stream, streams[chunk.stream].feed(chunk.data))
        if streams["stdout"].end and streams["stderr"].end:
            return streams["stdout"].end
    return None
