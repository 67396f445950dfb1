"""What a VMM is asked to run, and what each can do. Names are relative to the sandbox's folder."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from keelvm_build import architectures, programs
from keelvm_build.host.tools import Argument

from ..errors import SandboxError

# Snapshots record these names.
KERNEL = "vmlinux"
INITRAMFS = "initramfs"
IMAGE = "image.sqfs"
ROOT_DISK = "vda.ext4"
SOCKET = "vmm.sock"
MEMORY = "memory"
STATE = "state"

_INHERITED = ("PATH", "HOME", "TMPDIR", "LANG", "LC_", "LD_", "QEMU_")

VmmName = Literal["qemu", "firecracker"]
Accel = Literal["kvm", "tcg"]


class VmmError(SandboxError):
    """The VMM failed. It may have ended, or have done a part of what it was asked."""


class VmmRefused(VmmError):
    """The VMM answered a command with an error, and so did not carry it out."""


class Machine(Struct, kw_only=True, frozen=True):
    """Part of the stored format: a saved machine is started again from just this."""

    vmm: VmmName
    version: str  # Of the VMM that runs it, or that saved it.
    arch: architectures.Name = "amd64"
    # `q35` or `virt` stands for the newest such type in `version`. A later QEMU is given its name.
    machine_type: str = "q35"
    accel: Accel
    host_cpu: str = ""  # Under KVM the guest has seen it, and depends on it.
    cpu_features: list[str] = []  # Of that CPU. An older record has none.
    cpus: int
    memory: int
    read_only_disks: list[str]
    image_layers: list[str] = []  # The digests of the layers that those disks name.
    arguments: list[str]  # For the kernel. The driver adds those that its VMM needs.
    nic: str | None = None  # "nat", or "tap:NAME".
    balloon: bool = False  # Whether it has the device by which a guest reports its free pages.
    # A page that a sharing copy frees gets its saved content back, and another kernel may count on
    # zeros there. It is False only for a kernel of the user's own.
    may_share: bool = True

    @property
    def read_only_files(self) -> list[str]:
        return [KERNEL, INITRAMFS, *self.read_only_disks, *map(layer_file, self.image_layers)]


def layer_file(digest: str) -> str:
    """The name of an image's layer in a sandbox's folder."""
    return f"layer-{digest}"


class Vmm(ABC):
    """A driver for one VMM. It runs in the supervisor, in the sandbox's folder.

    Making one starts the VMM's process, which inherits `keep_open` and has the guest's console on
    its stdout. The guest's vsock is reached at SOCKET, by Firecracker's handshake. `saved` is a
    folder with MEMORY and STATE to load, or None to boot. `folders` are connections to virtiofsd,
    which only QEMU takes.
    """

    process: subprocess.Popen[bytes]

    @abstractmethod
    def __init__(
        self, machine: Machine, keep_open: Sequence[int], saved: Path | None, folders: Sequence[int]
    ) -> None: ...

    @abstractmethod
    async def start(self) -> None:
        """Boot or, if there is a saved machine, load it and leave it frozen with all its devices.

        A restore does here all that can fail, while the saved memory still fits the disk.
        """

    @abstractmethod
    async def freeze(self) -> None:
        """Stop the guest's CPUs."""

    @abstractmethod
    async def save(self, into: Path) -> None:
        """Write MEMORY and STATE. The disk is flushed, and all connections are lost."""

    @abstractmethod
    async def thaw(self) -> None:
        """Let the guest run, also after a `freeze` or a `save` that has failed.

        The first after a restore is one command: if it raises `VmmRefused`, the guest has not run.
        """

    async def write_to(self, layer: Path) -> None:
        """Make an empty layer the top of the frozen guest's disk. Only QEMU has layers."""
        raise NotImplementedError

    async def begin_merge(self, base: Path) -> None:
        """Copy the layers above `base` into the top, while the guest runs. `end_merge` follows."""
        raise NotImplementedError

    async def end_merge(self, *, keep: bool) -> None:
        """With `keep`, which needs a frozen guest, the top rests on that base from now on.

        It does nothing if the merge has ended already.
        """
        raise NotImplementedError

    @abstractmethod
    def resident_memory(self) -> int:
        """The bytes of the guest's RAM that take room on the host."""

    async def compact(self, saved: Path) -> None:  # noqa: B027
        """Shrink the files of a save. The guest may be running again meanwhile."""


def spawn(
    command: Sequence[Argument], keep_open: Sequence[int], stdout: int = subprocess.PIPE
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        programs.tied_to_parent(command),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        pass_fds=keep_open,
        # Any other variable may become a secret, when a sandbox is taken from a pool.
        env={name: value for name, value in os.environ.items() if name.startswith(_INHERITED)},
    )
