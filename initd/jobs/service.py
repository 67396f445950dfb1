"""The calls about jobs."""

import re

import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire import jobs as wire
from vsock_rpc.wire.base import Offset
from vsock_rpc.wire.errors import InvalidArgument
from vsock_rpc.wire.jobs import Finished, JobInfo, JobList, Progress

from ..rpc.connection import Connection, stream_data
from ..rpc.owners import Owners
from ..rpc.server import Handlers
from .job import Job
from .output import Log
from .table import JobTable

# Watching for a disconnect makes a short job a tenth slower, so it begins only after this long.
_SHORT_JOB_SECONDS = 0.1
_RANDOM_ID = re.compile("[0-9a-f]{12}")  # For clients that do not say which ids are chosen.


class JobService:
    def __init__(self, table: JobTable, owners: Owners) -> None:
        self._table = table
        self._owners = owners
        owners.cleanups.append(table.kill_owned)

    def handlers(self) -> Handlers:
        return {
            wire.Start: self.start,
            wire.Output: self.output,
            wire.Stdin: self.stdin,
            wire.Signal: self.signal,
            wire.Kill: self.kill,
            wire.Resize: self.resize,
            wire.Detach: self.detach,
            wire.GetJob: self.describe,
            wire.ListJobs: self.list,
        }

    async def start(self, call: wire.Start, connection: Connection) -> Progress | Finished:
        self._owners.add_connection(call.owner, connection)
        self._table.release(call.owner, call.release)
        call.chosen = call.chosen or not _RANDOM_ID.fullmatch(call.id)
        job = await self._table.start(call)
        if not call.follow:
            return Progress(pid=job.pid)
        await connection.send_event(Progress(pid=job.pid))
        return await _stream(job, connection, 0, call.owner, follow=True)

    async def output(self, call: wire.Output, connection: Connection) -> Finished:
        self._owners.add_connection(call.owner, connection)
        job = await self._table.get(call.job)
        if call.offset > job.log.end:
            raise InvalidArgument(f"offset {call.offset} is past the output's end, {job.log.end}")
        return await _stream(job, connection, call.offset, call.owner, follow=call.follow)

    async def stdin(self, call: wire.Stdin, connection: Connection) -> Offset:
        job = await self._table.get(call.job)
        incoming = job.input_from(call.writer)

        async def write(data: memoryview) -> int:
            while True:
                with trio.move_on_after(1):
                    return await job.stdio.write(data)
                connection.check_alive()

        async with incoming.attempt(), job.input_lock:
            incoming.resume_at(call.offset)
            while (data := stream_data(await connection.receive())) is not None:
                left = memoryview(incoming.skip_repeated(data))
                while left:
                    count = await write(left)
                    left = left[count:]
                    incoming.position += count
            if call.close and not incoming.ended:
                await job.stdio.end_input()
                incoming.ended = True
        return Offset(incoming.position)

    async def signal(self, call: wire.Signal, connection: Connection) -> None:
        (await self._table.get(call.job)).signal(call.signal)

    async def kill(self, call: wire.Kill, connection: Connection) -> Finished:
        job = await self._table.get(call.job)
        await job.kill(call.grace)
        return Finished(job.outcome)

    async def resize(self, call: wire.Resize, connection: Connection) -> None:
        (await self._table.get(call.job)).stdio.resize(call.rows, call.columns)

    async def detach(self, call: wire.Detach, connection: Connection) -> None:
        self._table.detach(await self._table.get(call.job))

    async def describe(self, call: wire.GetJob, connection: Connection) -> JobInfo:
        return (await self._table.get(call.job)).describe()

    async def list(self, call: wire.ListJobs, connection: Connection) -> JobList:
        jobs = []
        for job in self._table.all():
            jobs.append(job.describe())
            if jobs[-1].pids:
                await trio.lowlevel.checkpoint()
        return JobList(jobs)


async def _stream(
    job: Job, connection: Connection, offset: int, owner: str | None, *, follow: bool
) -> Finished:
    def acknowledge(offset: int) -> None:
        if owner is not None and owner == job.owner:
            job.log.acknowledge(offset)

    acknowledge(offset)
    if follow and offset == job.log.end and not job.log.finished.is_set():
        with trio.move_on_after(_SHORT_JOB_SECONDS):
            await job.log.wait_for_change()
    if job.log.finished.is_set() and offset == job.log.end:
        return Finished(job.outcome)
    async with connection.cancel_on_disconnect(acknowledge):
        while follow and not job.log.finished.is_set():
            if offset == job.log.end:
                await job.log.wait_for_change()
            else:
                offset = await _send(job.log, connection, offset, job.log.end)
        complete = job.log.finished.is_set()
        # Up to the end as it is now: a daemon that the command left could write for ever.
        await _send(job.log, connection, offset, job.log.end)
    return Finished(job.outcome if complete else None)


async def _send(log: Log, connection: Connection, offset: int, stop: int) -> int:
    while offset < stop:
        if offset < log.start:
            offset = log.start
            await connection.send_event(Progress(offset=offset))
            continue
        parts: list[bytes] = []
        for kind, data in log.read(offset, stop):
            parts += frames.header(kind, len(data)), data
            offset += len(data)
        await connection.send(*parts)
    return offset
