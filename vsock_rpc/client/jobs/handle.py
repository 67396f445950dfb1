"""A handle on a job."""

import anyio

from ...wire import frames
from ...wire import jobs as wire
from ...wire.frames import Kind
from ...wire.jobs import JobInfo
from ..sources import Content, Source, data_frames
from ..streams import AsyncStream
from ..transport.link import Link, new_id
from ..transport.retries import Exchange
from .output import Chunks, Lines
from .results import Chunk, Result

# A part fits the guest's socket buffer, so the guest sees it if the connection closes behind it.
_STDIN_PART = 192 << 10


class AsyncStdin:
    def __init__(self, link: Link, job: str, boot: str | None) -> None:
        self._link = link
        self._job = job
        self._boot = boot
        self._writer = new_id()
        self._offset = 0
        self._turn = anyio.Lock(fast_acquire=True)

    async def write(self, content: Content) -> None:
        """Return once the job's input has taken it all. If that is closed: `BrokenPipeError`."""
        await self._send(Source(content, gather=False), close=False)

    async def close(self) -> None:
        """End the input. On a terminal, this types the end-of-file key."""
        await self._send(Source(b"", gather=False), close=True)

    async def _send(self, source: Source, *, close: bool) -> None:
        async with self._turn:
            while True:
                data = await source.read(_STDIN_PART)
                if data or (close and source.ended):
                    await self._send_part(data, close=close and source.ended)
                if source.ended:
                    return

    async def _send_part(self, data: memoryview, *, close: bool) -> None:
        call = wire.Stdin(self._job, self._writer, self._offset, close)
        parts = data_frames(frames.encode(Kind.CALL, call), data)
        # If this fails, how much arrived is unknown. So is the offset, unless we start afresh.
        self._writer, self._offset = new_id(), 0
        await Exchange(self._link, call, self._boot, request=lambda age: parts).result()
        if not close:
            self._writer, self._offset = call.writer, call.offset + len(data)


class AsyncJob:
    """Made by `spawn` and `attach`."""

    def __init__(self, link: Link, output: Chunks, pid: int, *, text: bool) -> None:
        self.id = output.cursor.call.job
        self.pid = pid
        self._link = link
        self._output = output
        self._lines = Lines(output)
        self._text = text
        self._boot = output.exchange.boot
        self.stdin = AsyncStdin(link, self.id, self._boot)

    def __repr__(self) -> str:
        return f"<job {self.id}, pid {self.pid}>"

    def chunks(self) -> AsyncStream[Chunk]:
        """The output as it comes. Iterating again goes on from where the last one stopped."""
        return self._output

    def lines(self) -> AsyncStream[str]:
        """The lines of stdout and stderr as they come, decoded and without their endings."""
        return self._lines

    async def wait(self, timeout: float | None = None) -> Result:
        """Read to the end. After `timeout` seconds, `TimeoutError`, and the job goes on."""
        output = self._output
        with anyio.move_on_after(timeout):
            await output.wait_for_end()
        if output.outcome is None:
            # The time may have gone on reading, or on the round trip, and not on the job.
            if (await self.info()).outcome is None:
                raise TimeoutError(f"job {self.id} is still running")
            await output.wait_for_end()
        assert output.outcome
        return Result(
            job=self.id,
            outcome=output.outcome.kind,
            exit_code=output.outcome.exit_code,
            signal=output.outcome.signal,
            stdout=output.captured["stdout"].value(text=self._text),
            stderr=output.captured["stderr"].value(text=self._text),
            truncated=sum(capture.dropped for capture in output.captured.values()),
            missed=output.missed,
            wall_time=output.outcome.wall_time,
            cpu_time=output.outcome.cpu_time,
            peak_memory=output.outcome.peak_memory,
            oom_kills=output.outcome.oom_kills,
        )

    async def info(self) -> JobInfo:
        return await self._link.call(wire.GetJob(self.id), self._boot)

    async def signal(self, number: int) -> None:
        """Signal the command's process group or, once it has ended, what it left running."""
        await self._link.call(wire.Signal(self.id, int(number), id=new_id()), self._boot)

    async def kill(self, grace: float = 2.0) -> None:
        """TERM the whole tree, KILL it after `grace` seconds, and return when it has gone."""
        await self._link.call(wire.Kill(self.id, grace), self._boot)

    async def detach(self) -> None:
        """Make a foreground job a detached one, which outlives this client."""
        await self._link.call(wire.Detach(self.id), self._boot)
        self._link.claims.discard(self.id)

    async def resize(self, rows: int, columns: int) -> None:
        await self._link.call(wire.Resize(self.id, rows, columns), self._boot)
