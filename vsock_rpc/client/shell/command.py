"""One command, from sending it until it is over."""

from contextlib import suppress

import anyio

from ...wire.errors import GuestError, NoSuchJob
from ..jobs.results import StreamName
from ..tasks import helper_tasks
from ..transport.link import new_id
from . import interrupting, journal, scripts
from .jobs import ShellJob
from .relay import Deliver, End, Relay, UntilEnd

TIMED_OUT = 124

_LOOK_EVERY = 1.0  # While a command may be waiting behind another client's.
_JOURNAL_DELAY = 0.05  # The guest leaves small writes in a job's pipe for 10 ms.
_END_POLLS = 20
_QUIET_POLLS = 60


class Command:
    def __init__(self, shell: ShellJob, relay: Relay, text: bytes) -> None:
        self.timed_out = False
        self.given_up = False
        self.shell = shell
        self.relay = relay
        self._name = f"{relay.job.id}.{new_id()}"
        self._token = new_id() + new_id()
        self._lines, self._text = scripts.request(text, relay.job.pid, self._name, self._token)
        self._missed_before = relay.job._output.missed
        self._offset_before = relay.job._output.cursor.offset
        self._sending = anyio.CancelScope()
        self._interrupting = anyio.Lock(fast_acquire=True)

    @property
    def missed(self) -> int:
        """Bytes that the guest dropped, as it does once it takes this client to have gone."""
        return self.relay.job._output.missed - self._missed_before

    async def send(self) -> None:
        """Raises `BrokenPipeError` or `NoSuchJob` if the shell's job has ended."""
        await self.shell.job.stdin.write(self._lines)

    async def follow(self, deliver: Deliver, timeout: float | None, *, shared: bool) -> End:
        """Deliver its output until it is over. In a `shared` shell, it may first have to wait."""
        streams: dict[StreamName, UntilEnd] = {
            "stdout": UntilEnd(self._token),
            "stderr": UntilEnd(self._token),
        }
        end: End | None = End(TIMED_OUT, abandoned=True)
        reading = anyio.CancelScope()
        async with helper_tasks() as group:
            if self._text:
                group.start_soon(self._send_text)
            if timeout is not None:
                group.start_soon(self._enforce_timeout, timeout, reading)
            if shared:
                group.start_soon(self._clear_the_way)
            with reading:
                end = await self.relay.read(streams, deliver)
            await self._interrupting.acquire()  # Processes may outlast an interrupted command.
        self._interrupting.release()
        if end is None:
            end = await self._end_of_job()
            await self.relay.read_rest(streams, deliver)
        self.timed_out |= end.abandoned
        return end

    async def give_up(self) -> bool:
        """End the command, or keep it from starting. Returns whether it had begun."""
        self.given_up = True
        self._sending.cancel()
        with suppress(BrokenPipeError, NoSuchJob):
            await self.relay.job.stdin.close()
        await anyio.sleep(_JOURNAL_DELAY)
        with suppress(NoSuchJob):
            if await self.shell.has_ended():
                return True
            entry = (await journal.read(self.shell)).get(self._name)
            if not entry and self.relay.job._output.cursor.offset > self._offset_before:
                return True  # It ended so long ago that it has left the journal.
            self.timed_out = not (entry and entry.ended)
            if entry and not entry.ended:
                await interrupting.interrupt(self.shell, self._name)
            return entry is not None
        return True

    async def _send_text(self) -> None:
        with self._sending, suppress(BrokenPipeError, NoSuchJob):
            await self.relay.job.stdin.write(self._text)

    async def _enforce_timeout(self, timeout: float, reading: anyio.CancelScope) -> None:
        await anyio.sleep(timeout)
        async with self._interrupting:
            began = await self.give_up()
        if began:
            await self._kill_if_silent()
        else:
            reading.cancel()

    async def _kill_if_silent(self) -> None:
        """End a shell that is too broken to mark the command's end. The relay ends with it."""
        quiet = 0
        while quiet < _QUIET_POLLS:
            await anyio.sleep(_JOURNAL_DELAY)
            quiet = quiet + 1 if await self.relay.is_read() else 0
        self.timed_out = True
        await self.shell.kill()

    async def _clear_the_way(self) -> None:
        """Until this command has begun, see that none of a lost client is keeping it waiting."""
        with suppress(NoSuchJob):
            while True:
                await anyio.sleep(_LOOK_EVERY)
                entries = await journal.read(self.shell)
                if self._name in entries:
                    return
                if entries and not (last := next(reversed(entries.values()))).ended:
                    async with self._interrupting:
                        await interrupting.interrupt_if_lost(self.shell, last)

    async def _end_of_job(self) -> End:
        """The relay has ended in the middle of the command, as it does with the shell's job."""
        for _ in range(_END_POLLS):
            if outcome := (await self.shell.job.info()).outcome:
                await self.shell.kill()
                return End(outcome.exit_code, shell_ended=True, signal=outcome.signal)
            await anyio.sleep(_JOURNAL_DELAY)
        raise GuestError(f"job {self.relay.job.id}, which carried the command's output, was ended")
