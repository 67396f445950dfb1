"""Whether the host has room for another sandbox."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vsock_rpc.internal import format_size

from .. import home
from .errors import ApiError

# A guest takes its RAM only as it uses it, so this is what a start needs, and not its size.
MEMORY_PER_START = 256 << 20
SPARE_MEMORY = 256 << 20
SPARE_DISK = 1 << 30


class Admission:
    """`running` gives the ids of the sandboxes that count against `limit`."""

    def __init__(self, limit: int, running: Callable[[], set[str]]) -> None:
        self._limit = limit
        self._running = running
        self._starting: set[str] = set()

    @contextmanager
    def room_for(self, sandbox: str) -> Iterator[None]:
        """Hold a place while the block starts that sandbox, or raise with status 429."""
        others = len((self._running() | self._starting) - {sandbox})
        if shortage := self._shortage(others):
            # Clients that see these words wait for a sandbox to end, so there has to be one.
            full = f"The maximum number of concurrent sandboxes ({others}) is reached"
            raise ApiError(429, f"{full if others else 'No sandbox can start'}: {shortage}")
        self._starting.add(sandbox)
        try:
            yield
        finally:
            self._starting.discard(sandbox)

    def _shortage(self, others: int) -> str | None:
        if others >= self._limit:
            return "see --max-sandboxes"
        if (free := free_memory()) < SPARE_MEMORY + (len(self._starting) + 1) * MEMORY_PER_START:
            return f"the host has only {format_size(free >> 20 << 20)} of memory free"
        if (free := shutil.disk_usage(home.root()).free) < SPARE_DISK:
            return f"the host has only {format_size(free >> 20 << 20)} of disk free"
        return None


def free_memory() -> int:
    return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
