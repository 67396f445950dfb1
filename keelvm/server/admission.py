"""Whether the host has room for another sandbox."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from vsock_rpc.internal import format_size

from .. import home
from ..home.keys import OPERATOR, Key
from ..hosts.base import Host
from ..hosts.local import LocalHost
from ..linux import free_memory
from . import metrics
from .errors import ApiError

# A guest takes its RAM only as it uses it, so this is what a start needs, and not its size.
MEMORY_PER_START = 256 << 20
SPARE_MEMORY = 256 << 20
SPARE_DISK = 1 << 30


class Admission:
    """`limit` is for the running ones among the sandboxes that this has admitted."""

    def __init__(self, host: Host, limit: int) -> None:
        self._host = host
        self._limit = limit
        self._starting: list[str] = []
        # Some may have ended. That is looked at only if it matters.
        self._admitted: dict[str, int] = {}  # With the memory of each, if its key has a limit.

    async def count_running(self) -> None:
        """Count the sandboxes that an earlier server has admitted."""
        self._admitted = {i.name: i.memory for i in await self._host.list({})} | self._admitted

    def rename(self, name: str, new: str) -> None:
        self._admitted[new] = self._admitted.pop(name, 0)

    @asynccontextmanager
    async def room_for(
        self, name: str, key: Key = OPERATOR, memory: int = 0
    ) -> AsyncIterator[None]:
        """Hold a place while the block starts that sandbox, or raise with status 429."""
        if key.name or self._shortage(name):  # The operator may have started one of that key's.
            before = self._admitted.keys() - {*self._starting}
            found = await self._host.list({})
            running = {i.name: i.memory for i in found if i.state not in ("paused", "stopped")}
            for ended in before - running.keys() - {*self._starting}:
                self._admitted.pop(ended, None)
            for own in running.keys() - {*self._starting} if key.name else ():
                if key.sees(own):
                    self._admitted[own] = running[own]
        if refusal := self._over_quota(name, key, memory) or self._refusal(name):
            metrics.REFUSED.inc()
            raise ApiError(429, refusal)
        self._admitted[name] = max(memory, self._admitted.get(name, 0))
        self._starting.append(name)
        try:
            with metrics.STARTS.time():
                yield
        finally:
            self._starting.remove(name)

    def _over_quota(self, name: str, key: Key, memory: int) -> str | None:
        own = [size for other, size in self._admitted.items() if other != name and key.sees(other)]
        if key.max_sandboxes is not None and len(own) >= key.max_sandboxes:
            return _refusal(len(own), "see this key's --max-sandboxes")
        if key.max_memory is not None and sum(own) + memory > key.max_memory:
            others = len(own) * (memory <= key.max_memory)
            return _refusal(others, f"this key's --max-memory is {format_size(key.max_memory)}")
        return None

    def _refusal(self, name: str) -> str | None:
        return (shortage := self._shortage(name)) and _refusal(self._others(name), shortage)

    def _others(self, name: str) -> int:
        return len(self._admitted) - (name in self._admitted)

    def _shortage(self, name: str) -> str | None:
        if self._others(name) >= self._limit:
            return "see --max-sandboxes"
        if not isinstance(self._host, LocalHost):  # Each node looks at its own.
            return None
        if (free := free_memory()) < SPARE_MEMORY + (len(self._starting) + 1) * MEMORY_PER_START:
            return f"the host has only {format_size(free >> 20 << 20)} of memory free"
        if (free := shutil.disk_usage(home.root()).free) < SPARE_DISK:
            return f"the host has only {format_size(free >> 20 << 20)} of disk free"
        return None


def _refusal(others: int, reason: str) -> str:
    """Clients that see the first words wait for a sandbox to end, so there has to be one."""
    full = f"The maximum number of concurrent sandboxes ({others}) is reached"
    return f"{full if others else 'No sandbox can start'}: {reason}"
