"""One sandbox as the server holds it."""

from collections import deque
from typing import Any

import anyio

from ...home import records
from ...home.folders import Folder
from ...sandbox import AsyncSandbox
from . import stored
from .guest.processes import Processes
from .guest.watches import Watches
from .stored import Lease


class Session:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.folder = Folder.named(lease.name)
        self.box = AsyncSandbox(self.folder)  # It lasts across pauses and boots.
        self.lock = anyio.Lock()  # For whatever starts, stops or saves it.
        self.processes = Processes(self.box)
        self.watches = Watches()
        self.uploads: deque[str] = deque(maxlen=1024)  # Their paths, for the watches.
        self.is_killed = False
        self.metrics: deque[dict[str, Any]] = deque(maxlen=720)
        self.cpu_before = (0.0, 0.0)  # The uptime and the CPU time at the last sample.

    @property
    def is_running(self) -> bool:
        return self.folder.is_ready()

    @property
    def is_listed(self) -> bool:
        """One that has stopped before its time counts as paused, since its disk is there."""
        lives = self.lease.seconds_left > 0 or self.lease.auto_pause
        return lives and not self.is_killed and self.folder.config_file.exists()

    def save(self) -> None:
        records.save(stored.lease_file(self.lease.id), self.lease, durable=True)
