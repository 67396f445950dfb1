"""Starting jobs: `spawn`, and `run` on top of it."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, TypedDict

import anyio

from ...wire.errors import GuestError, GuestLost, InvalidArgument, ProtocolError
from ...wire.jobs import Command, Kill, Output, Start
from ...wire.units import parse_size
from ..arguments import Text, User
from ..callbacks import call_back
from ..sources import Source
from ..tasks import helper_tasks
from ..transport.link import Link
from ..transport.retries import Exchange
from .handle import AsyncJob
from .output import Chunks
from .results import Result

Callback = Callable[[Any], object]

_GRACE = 6  # Times `patience`: how long past a job's timeout the guest has to end it.
_TICKS = 10


class JobOptions(TypedDict, total=False):
    """The keyword arguments that `run` and `spawn` share. `run` describes them."""

    env: Mapping[str, str] | Mapping[bytes, bytes] | None
    workdir: Text | None
    user: User
    timeout: float | None
    tty: bool | tuple[int, int]
    max_memory: int | str | None
    max_pids: int | None
    max_cpus: float | None


def encode_env(env: Mapping[str, str] | Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}


def build(command: Text | Sequence[Text], options: JobOptions, *, stdin: bool) -> Command:
    if unknown := options.keys() - JobOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    argv, shell = [], None
    if isinstance(command, str | bytes):
        shell = os.fsencode(command)
    else:
        argv = [
            os.fsencode(a) for a in ([command] if isinstance(command, os.PathLike) else command)
        ]
    workdir, user, tty = options.get("workdir"), options.get("user"), options.get("tty")
    memory = options.get("max_memory")
    return Command(
        argv=argv,
        shell=shell,
        env=encode_env(options.get("env") or {}),
        workdir=None if workdir is None else os.fsencode(workdir),
        user=None if user is None else str(user),
        stdin=stdin,
        tty=(24, 80) if tty is True else tty or None,
        timeout=options.get("timeout"),
        max_memory=parse_size(memory) if isinstance(memory, str) else memory,
        max_pids=options.get("max_pids"),
        max_cpus=options.get("max_cpus"),
    )


async def start(link: Link, call: Start, *, text: bool, max_output: int | None) -> AsyncJob:
    """With `call.follow`, the output comes on the same connection, which saves a round trip."""
    if max_output is not None and max_output < 0:
        raise InvalidArgument(f"max_output cannot be {max_output}")
    reading = Output(call.id, owner=call.owner)
    output = Chunks(link, reading, max_output=max_output, start=call if call.follow else None)
    separate = None if call.follow else Exchange(link, call)
    starting = separate or output.exchange

    async def started() -> int:
        if not separate:
            return await output.wait_for_pid()
        pid = (await separate.result()).pid
        if pid is None:
            raise ProtocolError("a job started with no pid")
        output.exchange.boot = starting.boot
        return pid

    if call.owner:
        output.on_end = link.keep_output(call.id, output)
    # Only a call that names its owner can release that owner's jobs.
    with link.releases() if call.owner else nullcontext(call.release) as call.release:
        try:
            return AsyncJob(link, output, await started(), text=text)
        except anyio.get_cancelled_exc_class():
            # A kill could overtake a start that is on its way, so wait for the start first.
            if starting.sent and call.owner:
                with anyio.CancelScope(shield=True), suppress(GuestError, OSError):
                    await started()
                    await link.call(Kill(call.id), starting.boot)
            output.on_end()
            raise
        except (OSError, GuestError):
            output.on_end()
            raise


async def finish(
    job: AsyncJob,
    source: Source | None,
    callbacks: Mapping[str, Callback | None],
    timeout: float | None,
) -> Result:
    """Feed the job and read it to the end. If that is interrupted, the job is killed."""
    in_callback = anyio.Lock(fast_acquire=True)
    try:
        async with helper_tasks() as group:
            if source:
                group.start_soon(_feed, job, source)
            if timeout is not None:
                group.start_soon(_enforce_timeout, job, timeout, in_callback)
            await _deliver(job, callbacks, in_callback)
    except BaseException as error:
        job._output.exchange.close()
        if not isinstance(error, GuestLost):
            with anyio.CancelScope(shield=True), suppress(GuestError, OSError):
                await job.kill()
            job._output.on_end()
        raise
    return await job.wait()


async def _enforce_timeout(job: AsyncJob, timeout: float, in_callback: anyio.Lock) -> None:
    """Raise `GuestLost` if the guest does not end the job at its timeout.

    Time spent in the caller's callbacks, or while the guest is frozen, does not count.
    """
    await anyio.sleep(timeout)
    ticks = 0
    while ticks < _GRACE * _TICKS:
        await anyio.sleep(job._link.patience / _TICKS)
        ticks += not (in_callback.locked() or job._link.is_frozen())
    raise GuestLost(f"the guest has not ended job {job.id} at its timeout")


async def _feed(job: AsyncJob, source: Source) -> None:
    try:
        await job.stdin._send(source, close=True)
    except BrokenPipeError as error:
        # A command need not read its input. The source's own failure is another matter.
        if getattr(error, "operation", None) != "stdin":
            raise


async def _deliver(
    job: AsyncJob, callbacks: Mapping[str, Callback | None], in_callback: anyio.Lock
) -> None:
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in callbacks}

    async def deliver(stream: str, data: bytes, *, final: bool = False) -> None:
        if callback := callbacks[stream]:
            value = decoders[stream].decode(data, final) if job._text else data
            if value:
                async with in_callback:
                    await call_back(callback, value)

    async for chunk in job.chunks():
        await deliver(chunk.stream, chunk.data)
    for stream in callbacks:
        await deliver(stream, b"", final=True)
