"""What a VMM is asked to run, and what each can do. Names are relative to the sandbox's folder."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from keelvm_build.host import tools

from ..errors import SandboxError

# Snapshots record these names.
KERNEL = "vmlinux"
INITRAMFS = "initramfs"
ROOT_DISK = "vda.ext4"
SOCKET = "vmm.sock"
MEMORY = "memory"
STATE = "state"


class VmmError(SandboxError):
    """The VMM refused, in its own words."""


class Machine(Struct, kw_only=True, frozen=True):
    """Part of the stored format: a saved machine is started again from just this."""

    vmm: str
    version: str
    accel: str
    host_cpu: str = ""  # Under KVM the guest has seen it, and depends on it.
    cpus: int
    memory: int
    read_only_disks: list[str]
    arguments: list[str]  # For the kernel. The driver adds those that its VMM needs.
    nic: str | None = None  # "nat", or "tap:NAME".

    @property
    def read_only_files(self) -> list[str]:
        return [KERNEL, INITRAMFS, *self.read_only_disks]


class Vmm(ABC):
    """Making one starts its process, with the console on its stdout."""

    process: subprocess.Popen[bytes]

    @abstractmethod
    def __init__(self, machine: Machine, keep_open: Sequence[int], saved: Path | None) -> None: ...

    @abstractmethod
    async def start(self) -> None:
        """Boot or, if there is a saved machine, load it and leave it frozen."""

    @abstractmethod
    async def freeze(self) -> None: ...

    @abstractmethod
    async def save(self, into: Path) -> None:
        """Write MEMORY and STATE. The disk is flushed, and all connections are lost."""

    @abstractmethod
    async def thaw(self) -> None:
        """Go on, also after a `freeze` or a `save` that has failed."""

    async def compact(self, saved: Path) -> None:  # noqa: B027
        """What is left of a save that need not keep the guest waiting."""


def tethered(command: Sequence[str]) -> list[str]:
    """The same command, as one that cannot outlive the thread that starts it."""
    return [tools.find("setpriv"), "--pdeathsig", "KILL", *command]


def spawn(command: Sequence[str], keep_open: Sequence[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        tethered(command),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        pass_fds=keep_open,
    )
