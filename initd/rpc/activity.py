"""When the guest was last in use, for a host that stops it once it is idle."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from vsock_rpc.wire.base import Call
from vsock_rpc.wire.files import Watch
from vsock_rpc.wire.harnesses import ListServices
from vsock_rpc.wire.jobs import Output, Stdin
from vsock_rpc.wire.system import Idle, Ping
from vsock_rpc.wire.tunnels import Accept, Connect, Refusals

from .connection import Connection

AWAKE = "/run/keelvm/awake"  # A service that touches this counts as in use.
_LEAST_PAUSE = 0.1
# Calls that can stay open with nothing happening. This is not `Call.waits`: a followed start is
# activity throughout, and a reader who stalls is none, whether it follows the output or not.
_PASSIVE = (Output, Stdin, Accept, Connect, Watch, ListServices)


def make_awake_file() -> None:
    os.makedirs(os.path.dirname(AWAKE))
    os.close(os.open(AWAKE, os.O_CREAT))
    os.chmod(AWAKE, 0o666)


class Activity:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self._busy = 0

    def touch(self) -> None:
        """Note that the guest is in use now. Safe to call from any thread."""
        self._last = time.monotonic()

    @contextmanager
    def busy(self, is_busy: bool = True) -> Iterator[None]:
        self._busy += is_busy
        try:
            yield
        finally:
            self._busy -= is_busy
            if is_busy:
                self.touch()

    @contextmanager
    def during(self, call: Call, connection: Connection) -> Iterator[None]:
        """Count a call as activity: for as long as it runs or, if passive, only its traffic."""
        if isinstance(call, Idle | Refusals) or (isinstance(call, Ping) and call.owner):
            yield
            return
        self.touch()
        connection.on_traffic = self.touch
        try:
            with self.busy(not isinstance(call, _PASSIVE)):
                yield
        finally:
            connection.on_traffic = None

    async def wait_idle(self, call: Idle, connection: Connection) -> None:
        async with connection.cancel_on_disconnect():
            while (left := call.seconds - self._idle_seconds()) > 0 or self._busy:
                pause = max(call.seconds, _LEAST_PAUSE) if self._busy else left
                await trio.sleep(pause)

    def _idle_seconds(self) -> float:
        quiet = time.monotonic() - self._last
        with suppress(OSError):
            if (age := time.time() - os.lstat(AWAKE).st_ctime) > -1:  # Or the clock was set back.
                return min(quiet, age)
        return quiet
