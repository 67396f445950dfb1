"""What the services need to know of where they run."""

import os
import time
from collections.abc import Callable

from msgspec import Struct, field

from harness_loader.manifest import Manifest
from vsock_rpc.wire.base import VERSION, Hello
from vsock_rpc.wire.jobs import Command

from .files.comparing import Layers
from .jobs.groups import Cgroups, Group, ProcessGroup
from .linux.fds import read_file


def new_boot_id() -> str:
    return os.urandom(8).hex()


class Machine(Struct):
    """The defaults are those of a plain service, which owns nothing but its children."""

    is_init: bool = False
    sealed: bool = False
    hold: bool = False  # Harness services wait for `configure`.
    guest_init: int | None = None  # A pidfd.
    public_roots: int = -1  # An open file of the runtime, in PEM.
    has_nic: bool = False
    expects_egress: bool = False
    runtime: int = -1  # A descriptor of our own folder, on a read-only mount that has no parent.
    layers: Layers | None = None
    resolvers: list[str] = []
    new_group: Callable[[bool, Command], Group] = ProcessGroup  # The first is `sealed`.
    cgroups: Cgroups | None = None
    owner_grace: float = 60.0
    harnesses: list[Manifest] = []
    image_env: dict[str, str] = {}
    timeline: dict[str, float] = {}
    boot: str = field(default_factory=new_boot_id)

    @property
    def capabilities(self) -> list[str]:
        ours = ["init", "cgroups", "egress"] if self.is_init else []
        ours += ["sealed"] if self.sealed else []
        return ["jobs", "files", "holes", "chown", "tunnels", "services", *ours]

    def hello(self) -> Hello:
        return Hello(VERSION, self.boot, self.capabilities)

    def record_step(self, step: str) -> None:
        """Note in the boot's timeline that `step` has just finished."""
        self.timeline[step] = round(uptime(), 3)


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    total, available = meminfo(b"MemTotal:", b"MemAvailable:")
    return total, available


def meminfo(*labels: bytes) -> list[int]:
    words = read_file("/proc/meminfo").split()
    return [int(words[words.index(label) + 1]) << 10 for label in labels]
