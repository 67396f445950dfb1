"""When a sandbox's time is up: at the end of its lifetime, or once it has been idle."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import anyio

from vsock_rpc import GuestError, internal

from ...home.records import Config
from ..protocol import Expire, Extend
from . import endpoint

_RETRY = 1.0


class Lifespan:
    """The lifetime goes by the host's clock. Only the guest can tell whether it is idle."""

    def __init__(self, config: Config) -> None:
        self.idle_timeout = config.idle_timeout
        self.pauses = False
        self._end = anyio.CancelScope(deadline=anyio.current_time() + (config.lifetime or math.inf))
        self._idle_call = anyio.CancelScope()

    @property
    def ends_at(self) -> float | None:
        left = self._end.deadline - anyio.current_time()
        return None if left == math.inf else time.time() + left

    def change(self, request: Extend | Expire) -> None:
        if isinstance(request, Expire):
            self._end.deadline, self.pauses = anyio.current_time() + request.seconds, request.pause
            return
        if request.lifetime is not None:
            wanted = anyio.current_time() + (request.lifetime or math.inf)
            self._end.deadline = max(self._end.deadline, wanted)
        if request.idle_timeout is not None and self.idle_timeout:
            self.idle_timeout = (
                max(self.idle_timeout, request.idle_timeout) if request.idle_timeout else None
            )
            self._idle_call.cancel()

    async def watch(self, on_end: Callable[[str], None]) -> None:
        with self._end:
            while self.idle_timeout:
                with anyio.CancelScope() as self._idle_call:
                    await _idle_for(self.idle_timeout)
                    on_end(f"it was idle for {self.idle_timeout:g} s")
                    return
            await anyio.sleep_forever()
        on_end("its lifetime was over")


async def _idle_for(seconds: float) -> None:
    async with internal.without_pings(endpoint.DIRECT) as guest:
        while True:
            with suppress(GuestError, OSError):  # As during a snapshot.
                await internal.wait_until_idle(guest, seconds)
                return
            await anyio.sleep(_RETRY)
