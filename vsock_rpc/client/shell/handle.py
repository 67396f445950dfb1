"""`AsyncShell`: one bash, and a client's commands in it."""

import codecs
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, overload

import anyio

from ...wire import jobs as wire
from ...wire.errors import GuestError, GuestLost, GuestRebooted, InvalidArgument, NoSuchJob
from ..callbacks import call_back
from ..jobs.commands import Callback, JobOptions
from ..jobs.results import (
    MAX_OUTPUT,
    Capture,
    CommandFailed,
    Data_co,
    OutputTooLong,
    Result,
    StreamName,
)
from ..tasks import helper_tasks, uninterrupted
from ..transport.link import Link, new_id
from . import jobs
from .command import TIMED_OUT, Command
from .jobs import ShellJob
from .relay import End, Relay

_RECORDED_AFTER = 0.5  # A shorter command is recorded only once, at its end.


@dataclass(frozen=True, kw_only=True, repr=False)
class ShellResult(Result[Data_co]):
    """How a shell's command ended, and its output.

    `job` is the job whose log takes the later output of what the command left running.
    `peak_memory` and `oom_kills` are not measured for a command, and are 0.
    """

    shell_ended: bool  # As after `exit`. The next command gets a new shell.


class AsyncShell:
    """A bash whose folder, variables and functions last between commands, made by `shell`.

    It runs one command at a time, and others wait for their turn. It has the `id` that it was
    opened with, or None.
    """

    def __init__(self, link: Link, id: str | None, options: JobOptions) -> None:
        self.id = id
        self._link = link
        self._options: JobOptions = options
        self._joins_any = all(value is None for value in options.values())
        self._lock = anyio.Lock(fast_acquire=True)
        self._shell: ShellJob | None = None
        self._relay: Relay | None = None
        self._unfinished: Command | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'without an id' if self.id is None else repr(self.id)}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @overload
    async def run(
        self,
        command: str | bytes,
        *,
        timeout: float | None = None,
        check: bool = False,
        text: Literal[False] = False,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> ShellResult[bytes]: ...
    @overload
    async def run(
        self,
        command: str | bytes,
        *,
        timeout: float | None = None,
        check: bool = False,
        text: Literal[True],
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> ShellResult[str]: ...
    @overload
    async def run(
        self,
        command: str | bytes,
        *,
        timeout: float | None = None,
        check: bool = False,
        text: bool,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> ShellResult: ...
    async def run(
        self,
        command: str | bytes,
        *,
        timeout: float | None = None,
        check: bool = False,
        text: bool = False,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> ShellResult:
        """Run a command in the shell, with /dev/null as its stdin, and return its result.

        The arguments are as for a guest's `run`. A `timeout`, a cancel, Ctrl-C or an exception in
        a callback ends the command and the processes that it started, and the shell goes on.
        """
        encoded = _checked(command, timeout, max_output)
        output = _Output({"stdout": on_stdout, "stderr": on_stderr}, max_output, text=text)
        async with self._lock:
            await self._tidy_up()
            try:
                sent = await self._send(encoded)
                began = anyio.current_time()
                record = wire.Record(
                    sent.shell.job.id, new_id(), encoded[: wire.MAX_TITLE], time.time()
                )
                async with helper_tasks() as helpers:
                    helpers.start_soon(self._record, record, _RECORDED_AFTER)
                    end = await sent.follow(output.add, timeout, shared=self.id is not None)
            except GuestLost:
                raise  # The next command tidies up, if the guest comes back.
            except BaseException:
                with suppress(GuestError, OSError):
                    await uninterrupted(self._tidy_up)
                raise
            self._unfinished = None
            wall_time = anyio.current_time() - began
            if end.left_writers or sent.given_up:
                await uninterrupted(self._retire_relay)
        await output.finish()
        result = output.result(sent, end, wall_time)
        record.outcome = wire.Outcome(result.outcome, result.exit_code, wall_time, result.signal)
        await self._record(record, 0)
        if check and result.exit_code:
            raise CommandFailed(result)
        if output.is_cut_unasked:
            raise OutputTooLong(result)
        return result

    async def kill(self) -> None:
        """End the shell and all that it has started. The next command gets a new shell."""
        # Another handle may have started a newer job for the id.
        newest = None if self.id is None else await jobs.find(self._link, self.id)
        for shell in filter(None, (self._shell, newest)):
            with suppress(GuestRebooted):
                await shell.kill()

    async def aclose(self) -> None:
        """Leave a shell that has an id. One that has none is ended, with all that it started."""
        self._closed = True
        with suppress(GuestError, OSError):  # The guest ends a lost client's jobs by itself.
            await uninterrupted(self._leave)

    async def _record(self, record: wire.Record, delay: float) -> None:
        """For the history on the host. The command's own result matters more."""
        await anyio.sleep(delay)
        with suppress(GuestError, OSError):  # An older guest lacks the call.
            await self._link.call(record)

    async def _leave(self) -> None:
        if self.id is None:
            await self.kill()
        elif not self._lock.locked():
            await self._tidy_up()
        await self._retire_relay()

    async def _open(self) -> Self:
        if self.id is not None:
            jobs.check_id(self.id)
        try:
            await self._connect()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def _connect(self) -> tuple[ShellJob, Relay]:
        if self._closed:
            raise GuestError("the shell is closed")
        if self._shell and self._relay and not await self._relay.has_ended():
            return self._shell, self._relay
        await self._retire_relay()
        with suppress(GuestRebooted):
            if self._shell and not await self._shell.has_ended():
                self._relay = await Relay.start(self._shell)
                return self._shell, self._relay
        if self._shell:
            with suppress(GuestRebooted):
                await self._shell.kill()  # What it left running.
        if self.id is None:
            self._shell = await jobs.start_private(self._link, self._options)
        else:
            self._shell = await jobs.start_or_join(
                self._link, self.id, self._options, as_it_is=self._joins_any
            )
            # If we have to start it again, it must not gain root's rights by that.
            self._options["user"] = self._shell.user
        self._relay = await Relay.start(self._shell)
        return self._shell, self._relay

    async def _send(self, text: bytes) -> Command:
        async def attempt() -> Command:
            self._unfinished = command = Command(*await self._connect(), text)
            await command.send()
            return command

        with suppress(BrokenPipeError, NoSuchJob):
            return await attempt()
        self._unfinished = None  # The job has just ended, and its relay does not know yet.
        await self._retire_relay()
        return await attempt()

    async def _tidy_up(self) -> None:
        """End a command whose caller no longer waits for it."""
        if self._unfinished:
            with suppress(GuestRebooted):
                await self._unfinished.give_up()
            self._unfinished = None
            await self._retire_relay()

    async def _retire_relay(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            with suppress(GuestLost):  # It then ends with the shell, or with this client.
                await relay.retire()


class _Output:
    """A command's output, for its callbacks and its result."""

    def __init__(
        self, callbacks: dict[StreamName, Callback | None], limit: int | None, *, text: bool
    ) -> None:
        self._callbacks = callbacks
        self._text = text
        self._captured = {name: Capture(limit) for name in callbacks}
        decoder = partial(codecs.getincrementaldecoder("utf-8"), "replace")
        self._decoders = {name: decoder() for name in callbacks}

    async def add(self, stream: StreamName, data: bytes, *, final: bool = False) -> None:
        self._captured[stream].add(data)
        if callback := self._callbacks[stream]:
            value = self._decoders[stream].decode(data, final) if self._text else data
            if value:
                await call_back(callback, value)

    async def finish(self) -> None:
        for stream in self._callbacks:
            await self.add(stream, b"", final=True)

    @property
    def is_cut_unasked(self) -> bool:
        return any(capture.is_cut_unasked for capture in self._captured.values())

    def result(self, command: Command, end: End, wall_time: float) -> ShellResult:
        outcome = wire.EXITED if end.signal is None else wire.SIGNALLED
        return ShellResult(
            exit_code=TIMED_OUT if command.timed_out else end.exit_code,
            outcome=wire.TIMED_OUT if command.timed_out else outcome,
            stdout=self._captured["stdout"].value(text=self._text),
            stderr=self._captured["stderr"].value(text=self._text),
            signal=end.signal,
            truncated=sum(capture.dropped for capture in self._captured.values()),
            missed=command.missed,
            wall_time=wall_time,
            cpu_time=end.cpu_time,
            peak_memory=0,
            oom_kills=0,
            job=command.relay.job.id,
            shell_ended=end.shell_ended,
        )


def _checked(command: str | bytes, timeout: float | None, max_output: int | None) -> bytes:
    if not isinstance(command, str | bytes):
        raise TypeError(f"a shell's command is a string, which shlex.join can make: {command!r}")
    if b"\0" in (encoded := os.fsencode(command)):
        raise InvalidArgument("a command cannot hold a NUL byte")
    if timeout is not None and not timeout >= 0:
        raise InvalidArgument(f"timeout cannot be {timeout}")
    if max_output is not None and max_output < 0:
        raise InvalidArgument(f"max_output cannot be {max_output}")
    return encoded
