"""Which VMM and accelerator to use, and whether they can take a saved machine."""

import resource
from typing import NamedTuple

from msgspec import structs

from keelvm_build import accel, bundles, programs, qemu
from keelvm_build.architectures import BY_NAME, HOST, Arch
from keelvm_build.host.tools import Program
from keelvm_build.qemu import series

from ..errors import SandboxError, cannot_restore
from . import firecracker
from .firecracker import Firecracker
from .machine import Accel, Machine, Vmm, VmmName
from .qemu import Qemu, files_needed

DRIVERS: dict[str, type[Vmm]] = {"qemu": Qemu, "firecracker": Firecracker}

# The series of QEMU through which an emulated machine of each type has been seen to run on. It may
# only move forward: the emulated CPU gains features, and programs that found one go on using it.
# Debian's 10.0 gives its own guests larger virtio queues than 11.1 loads.
_UPGRADES = {"pc-q35-7.2": {(7, 2), (10, 0), (11, 1)}}

_SMALLEST_REPORT = 3  # 32 kB. Of 2 MB, the kernel's default, few blocks are ever free as a whole.
_LARGEST_REPORT = 10  # The kernel has no larger free blocks.


class Choice(NamedTuple):
    vmm: VmmName
    version: str
    accel: Accel
    host_cpu: str = ""

    @property
    def takes_free_pages_back(self) -> bool:
        return self.vmm == "qemu" or series(self.version) >= firecracker.REPORTS_FREE_PAGES_SINCE

    def reporting_order(self, memory: int) -> int:
        """The guest is to report free blocks of at least 2 to this power of pages."""
        order = _SMALLEST_REPORT
        if self.vmm == "firecracker":
            while (
                order < _LARGEST_REPORT and memory >> (12 + order) > firecracker.MAX_REPORTED_BLOCKS
            ):
                order += 1
        return order

    def __str__(self) -> str:
        cpu = f" on CPU {self.host_cpu}" if self.host_cpu else ""
        return f"{self.vmm} {self.version} with {self.accel}{cpu}"


def choose(vmm: str, asked: str, arch: Arch = HOST, saved_by: str | None = None) -> Choice:
    """Pick a VMM, and fetch it if need be. `saved_by` is the version that saved the memory."""
    programs.find("setpriv")
    if arch.is_foreign:
        if vmm == "firecracker" or asked == "kvm":
            needs = "Firecracker" if vmm == "firecracker" else "KVM"
            raise SandboxError(f"{needs} cannot run an {arch.name} guest on this {HOST.name} host")
        return Choice("qemu", _qemu_version(arch, saved_by), "tcg")
    if vmm == "firecracker" and asked == "tcg":
        raise SandboxError("Firecracker cannot emulate: it needs KVM")
    program = None if vmm == "qemu" or asked == "tcg" else firecracker.program()
    if vmm == "firecracker" and not program:
        raise SandboxError("firecracker is not on PATH, and KEELVM_FIRECRACKER is not set")
    problem = None if asked == "tcg" else accel.kvm_problem()
    if problem and (asked == "kvm" or vmm == "firecracker"):
        raise SandboxError(f"KVM cannot be used: {problem}")
    if program and not problem:
        programs.find("fallocate")
        return Choice("firecracker", qemu.version(Program(program)), "kvm", accel.host_cpu())
    if problem or asked == "tcg":
        return Choice("qemu", _qemu_version(arch, saved_by), "tcg")
    return Choice("qemu", _qemu_version(arch, saved_by), "kvm", accel.host_cpu())


def check_restorable(saved: Machine, vmm: str, asked: str, title: str) -> Machine:
    """Return the saved machine as it is to run here, or raise `CannotRestore`.

    `auto` takes whatever the saved machine needs.
    """
    needed = Choice(saved.vmm, saved.version, saved.accel, saved.host_cpu)
    if vmm == "auto" and asked in ("auto", saved.accel):
        vmm = saved.vmm
    if asked == "auto" and vmm == saved.vmm:
        asked = saved.accel
    try:
        here = choose(vmm, asked, BY_NAME[saved.arch], saved.version)
    except SandboxError as error:  # A download that fails is no reason to give the memory up.
        raise cannot_restore(title, f"it needs {needed}, and {error}") from None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The supervisor raises the soft one.
    if here.vmm == "qemu" and limit < (files := files_needed(saved)):
        raise cannot_restore(title, f"it needs {files} open files, and `ulimit -Hn` is {limit}")
    if here._replace(version=saved.version) == needed:
        if lacking := sorted({*saved.cpu_features} - {*accel.cpu_features()}):
            raise cannot_restore(
                title, f"it ran on a CPU with {', '.join(lacking)}, unlike this one"
            )
        old, new = series(saved.version), series(here.version)
        if old == new:
            return structs.replace(saved, version=here.version)
        pinned = "pc-q35-{}.{}".format(*old) if saved.machine_type == "q35" else saved.machine_type
        if saved.accel == "tcg" and old < new and {old, new} <= _UPGRADES.get(pinned, set()):
            return structs.replace(saved, version=here.version, machine_type=pinned)
    raise cannot_restore(title, f"it was saved by {needed}, and this is {here}")


def _qemu_version(arch: Arch, saved_by: str | None) -> str:
    programs.find("qemu-img")
    if (program := qemu.find(arch, saved_by)).loader:
        bundles.keep_fresh(qemu.package(arch))
    return qemu.version(program)
