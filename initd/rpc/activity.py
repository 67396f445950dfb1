"""When the guest was last in use, for a host that stops it once it is idle."""

import os
import time
from contextlib import suppress

import trio

from vsock_rpc.wire.base import Call
from vsock_rpc.wire.files import Watch
from vsock_rpc.wire.jobs import GetRecords, Output, Stdin
from vsock_rpc.wire.system import Idle, Ping
from vsock_rpc.wire.tunnels import Accept, Connect, Refusals

from .connection import Connection

AWAKE = "/run/keelvm/awake"  # A service that touches this counts as in use.
_LEAST_PAUSE = 0.1
# Calls that can stay open with nothing happening. This is not `Call.waits`: a followed start is
# activity throughout, and a reader who stalls is none, whether it follows the output or not.
_PASSIVE = (Output, Stdin, Accept, Connect, Watch)
_UNNOTICED = (Idle, Refusals, GetRecords)  # The host's own.


def make_awake_file() -> None:
    os.makedirs(os.path.dirname(AWAKE))
    os.close(os.open(AWAKE, os.O_CREAT))
    os.chmod(AWAKE, 0o666)


class Activity:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self.busy: set[object] = set()  # The calls and jobs that keep it in use until they `end`.

    def touch(self) -> None:
        """Note that the guest is in use now. Safe to call from any thread."""
        self._last = time.monotonic()

    def begin_call(self, call: Call, connection: Connection) -> None:
        """Count a call as activity: for as long as it runs or, if passive, only its traffic."""
        if isinstance(call, _PASSIVE):
            self.touch()
            connection.on_traffic = self.touch
        elif not isinstance(call, _UNNOTICED) and not (isinstance(call, Ping) and call.owner):
            self.busy.add(connection)

    def end(self, work: object) -> None:
        if work in self.busy:
            self.busy.remove(work)
            self.touch()

    async def wait_idle(self, call: Idle, connection: Connection) -> None:
        async with connection.cancel_on_disconnect():
            while (left := call.seconds - self._idle_seconds()) > 0 or self.busy:
                pause = max(call.seconds, _LEAST_PAUSE) if self.busy else left
                await trio.sleep(pause)

    def _idle_seconds(self) -> float:
        quiet = time.monotonic() - self._last
        with suppress(OSError):
            if (age := time.time() - os.lstat(AWAKE).st_ctime) > -1:  # Or the clock was set back.
                return min(quiet, age)
        return quiet
