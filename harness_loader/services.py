"""Keeping a harness's command running, and knowing when it is ready."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

import trio

from .manifest import Command, Manifest, Ready

WAITING = "waiting"
STARTING = "starting"
READY = "ready"
RESTARTING = "restarting"
EXITED = "exited"
FAILED = "failed"

FAILURES = 5  # In a row, and it is reported as failed.
_STEADY = 10.0  # Ready for this long, and earlier failures are forgotten.
_UP = 1.0  # With no check, a run that lasts this long is ready.
_DELAYS = (0.1, 30.0)
_POLLS = (0.02, 0.5)
_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))

Env = Mapping[bytes, bytes]


class StartError(Exception):
    """The command could not be started."""


class Run(Protocol):
    id: str

    async def wait(self) -> int:
        """The exit code, once all output is in."""

    async def kill(self) -> None:
        """End the command and all that it started."""

    def last_output(self) -> bytes: ...


class Spawner(Protocol):
    async def start(self, spec: Manifest, env: Env) -> Run: ...

    async def succeeds(self, spec: Manifest, env: Env, command: Command) -> bool: ...


class Service:
    def __init__(self, spec: Manifest, spawner: Spawner, on_change: Callable[[], None]) -> None:
        self.spec = spec
        self.state = WAITING
        self.restarts = 0
        self.run: Run | None = None
        self.problem: str | None = None  # How the last run failed, and what it wrote.
        self.last_output = b""
        self._spawner = spawner
        self._on_change = on_change
        self._env: Env = {}
        self._failures = 0
        self._current = trio.CancelScope()

    def set_env(self, env: Env) -> None:
        """A change starts the service again, since a process cannot be given a new one."""
        if env != self._env:
            self._env = env
            if self.state != WAITING:
                self._current.cancel()
                self._set_state(STARTING)

    async def supervise(self) -> None:
        while True:
            self._failures = 0
            self._set_state(STARTING)
            with trio.CancelScope() as self._current:
                await self._follow_policy()
                await trio.sleep_forever()
            await self._kill_last_run()

    async def _follow_policy(self) -> None:
        while True:
            problem = await self._attempt()
            if not problem and self.spec.restart != "always":
                self._set_state(EXITED)
                return
            self._failures += 1
            self.problem = problem or "it exited with code 0"
            self.last_output = self.run.last_output() if self.run else b""
            if self.spec.restart == "never":
                self._set_state(FAILED)
                return
            self._set_state(FAILED if self._failures >= FAILURES else RESTARTING)
            await trio.sleep(min(_DELAYS[0] * 2 ** min(self._failures - 1, 16), _DELAYS[1]))
            await self._kill_last_run()
            if self.state != FAILED:
                self._set_state(STARTING)

    async def _attempt(self) -> str | None:
        """One run. Returns what went wrong, if anything did."""
        ready = self.spec.ready
        stale = await _version(ready.file) if ready and ready.file else None
        try:
            with trio.CancelScope(shield=True):  # Or the job could start with no one knowing it.
                self.run = run = await self._spawner.start(self.spec, self._env)
        except StartError as error:
            self.run = None
            return f"it could not start: {error}"
        timed_out = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._wait_until_ready, run, stale, timed_out)
            code = await run.wait()
            nursery.cancel_scope.cancel()
        if ready and timed_out.is_set():
            self._failures = max(self._failures, FAILURES)  # Whoever waits has waited enough.
            return f"it was not ready after {ready.timeout:g} s"
        return f"it exited with code {code}" if code else None

    async def _wait_until_ready(self, run: Run, stale: object, timed_out: trio.Event) -> None:
        if ready := self.spec.ready:
            delay = _POLLS[0]
            with trio.move_on_after(ready.timeout) as timeout:
                while not await self._is_ready(ready, stale):
                    await trio.sleep(delay)
                    delay = min(delay * 1.5, _POLLS[1])
            if timeout.cancelled_caught:
                timed_out.set()
                await run.kill()
                return
        else:
            await trio.sleep(_UP)
        self._set_state(READY)
        await trio.sleep(_STEADY)
        self._failures = 0

    async def _is_ready(self, ready: Ready, stale: object) -> bool:
        if ready.port:
            return await _is_listening(ready.port)
        if ready.file:
            return await _version(ready.file) not in (None, stale)
        assert ready.command
        return await self._spawner.succeeds(self.spec, self._env, ready.command)

    async def _kill_last_run(self) -> None:
        """What the last run left may hold the port that the next one needs."""
        self.restarts += 1
        if self.run:
            await self.run.kill()

    def _set_state(self, state: str) -> None:
        self.state = state
        self._on_change()


async def _is_listening(port: int) -> bool:
    for family, host in _LOOPBACKS:
        with suppress(OSError), trio.socket.socket(family) as sock:
            await sock.connect((host, port))
            return True
    return False


async def _version(path: str) -> object:
    """Identify a file's state, so that one from an earlier run or boot does not count."""
    try:
        status = await trio.to_thread.run_sync(os.stat, path, abandon_on_cancel=True)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
