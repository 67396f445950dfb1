"""The calls about jobs."""

import re
from collections.abc import Callable
from typing import Any

import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire import jobs as wire
from vsock_rpc.wire.base import Offset
from vsock_rpc.wire.errors import InvalidArgument
from vsock_rpc.wire.frames import Kind
from vsock_rpc.wire.jobs import Finished, JobList, Progress

from ..rpc.connection import SMALL_SEND, Connection, stream_data
from ..rpc.owners import Owners
from ..rpc.server import Handler, Handlers
from .job import Job
from .output import Log
from .table import JobTable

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
            wire.Signal: self._on_job(lambda job, call: job.signal(call.signal)),
            wire.Kill: self.kill,
            wire.Resize: self._on_job(lambda job, call: job.stdio.resize(call.rows, call.columns)),
            wire.Detach: self._on_job(lambda job, call: self._table.detach(job)),
            wire.GetJob: self._on_job(lambda job, call: job.describe()),
            wire.ListJobs: self.list,
            wire.GetRecords: self._table.journal.report,
            wire.Record: self._on_job(self._record),
        }

    def _on_job(self, work: Callable[[Job, Any], object]) -> Handler:
        async def handler(call: Any, connection: Connection) -> object:
            return work(await self._table.get(call.job), call)

        return handler

    def _record(self, job: Job, call: wire.Record) -> None:
        own, title = job.describe(with_pids=False), call.command[: wire.MAX_TITLE]
        info = wire.JobInfo(call.id, own.pid, title, own.user, call.started, outcome=call.outcome)
        self._table.journal.add(info)

    async def start(self, call: wire.Start, connection: Connection) -> Progress | Finished:
        self._owners.add_connection(call.owner, connection)
        self._table.release(call.owner, call.release)
        call.chosen = call.chosen or not _RANDOM_ID.fullmatch(call.id)
        job = await self._table.start(call)
        if not call.follow:
            return Progress(pid=job.pid)
        connection.unsent.append(frames.encode(Kind.EVENT, Progress(pid=job.pid)))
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

        async def receive() -> None:
            await job.writing.wait(job.id)
            with job.writing.track(job.id):
                incoming.resume_at(call.offset)
                while (data := stream_data(await connection.receive())) is not None:
                    left = memoryview(incoming.skip_repeated(data))
                    while left:
                        count = await job.stdio.write(left, connection.check_alive)
                        self._table.batching.note_input()
                        left = left[count:]
                        incoming.position += count
                if call.close and not incoming.ended:
                    await job.stdio.end_input(connection.check_alive)
                    incoming.ended = True

        await incoming.attempt(connection, receive)
        return Offset(incoming.position)

    async def kill(self, call: wire.Kill, connection: Connection) -> Finished:
        job = await self._table.get(call.job)
        await job.kill(call.grace)
        return Finished(job.outcome)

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
    log = job.log

    def acknowledge(offset: int) -> None:
        if owner is not None and owner == job.owner:
            log.acknowledge(offset)

    acknowledge(offset)
    if log.finished.is_set() and log.end - offset < SMALL_SEND:
        _queue(log, connection, offset, log.end)
        return Finished(job.outcome)
    await connection.send()
    async with connection.cancel_on_disconnect(acknowledge):
        while follow and not log.finished.is_set():
            if offset == log.end:
                await log.changed.wait()
            offset = _queue(log, connection, offset, log.end)
            await connection.send()
        # Up to the end as it is now: a daemon that the command left could write for ever.
        complete, stop = log.finished.is_set(), log.end
        while offset < stop:
            offset = _queue(log, connection, offset, stop)
            await connection.send()
    return Finished(job.outcome if complete else None)


def _queue(log: Log, connection: Connection, offset: int, stop: int) -> int:
    """Have the next send take one batch, and return the offset after it."""
    if offset < log.start:
        offset = log.start
        connection.unsent.append(frames.encode(Kind.EVENT, Progress(offset=offset)))
    for kind, data in log.read(offset, stop):
        connection.unsent += frames.header(kind, len(data)), data
        offset += len(data)
    return offset
