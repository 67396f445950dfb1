"""Which VMM and accelerator to use, and whether they can take a saved machine."""

import re
import resource
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from keelvm_build.architectures import BY_NAME, HOST, Arch
from keelvm_build.host import tools
from keelvm_build.host.files import stamp

from ..errors import SandboxError, cannot_restore
from . import accel, firecracker, qemu
from .firecracker import Firecracker
from .machine import Accel, Machine, Vmm, VmmName, series
from .qemu import Qemu

DRIVERS: dict[str, type[Vmm]] = {"qemu": Qemu, "firecracker": Firecracker}

# The series of QEMU through which an emulated machine of each type has been seen to run on. It may
# only move forward: the emulated CPU gains features, and programs that found one go on using it.
# Debian's 10.0 gives its own guests larger virtio queues than 11.1 loads.
_UPGRADES = {"pc-q35-7.2": {(7, 2), (10, 0), (11, 1)}}

_SMALLEST_REPORT = 3  # 32 kB. Of 2 MB, the kernel's default, few blocks are ever free as a whole.
_LARGEST_REPORT = 10  # The kernel has no larger free blocks.

_versions: dict[str, str] = {}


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


def choose(vmm: str, asked: str, arch: Arch = HOST) -> Choice:
    if arch.is_foreign:
        if vmm == "firecracker" or asked == "kvm":
            needs = "Firecracker" if vmm == "firecracker" else "KVM"
            raise SandboxError(f"{needs} cannot run an {arch.name} guest on this {HOST.name} host")
        return Choice("qemu", version(qemu.program(arch)), "tcg")
    if vmm == "firecracker" and asked == "tcg":
        raise SandboxError("Firecracker cannot emulate: it needs KVM")
    program = None if vmm == "qemu" or asked == "tcg" else firecracker.program()
    if vmm == "firecracker" and not program:
        raise SandboxError("firecracker is not on PATH, and KEELVM_FIRECRACKER is not set")
    problem = None if asked == "tcg" else accel.kvm_problem()
    if problem and (asked == "kvm" or vmm == "firecracker"):
        raise SandboxError(f"KVM cannot be used: {problem}")
    if program and not problem:
        return Choice("firecracker", version(program), "kvm", accel.host_cpu())
    if problem or asked == "tcg":
        return Choice("qemu", version(qemu.program()), "tcg")
    return Choice("qemu", version(qemu.program()), "kvm", accel.host_cpu())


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
        here = choose(vmm, asked, BY_NAME[saved.arch])
    except (SandboxError, tools.BuildError) as error:
        raise cannot_restore(title, f"it needs {needed}, and {error}") from None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # The supervisor raises the soft one.
    if here.vmm == "qemu" and limit < (files := qemu.files_needed(saved)):
        raise cannot_restore(title, f"it needs {files} open files, and `ulimit -Hn` is {limit}")
    if here._replace(version=saved.version) == needed:
        old, new = series(saved.version), series(here.version)
        if old == new:
            return structs.replace(saved, version=here.version)
        pinned = "pc-q35-{}.{}".format(*old) if saved.machine_type == "q35" else saved.machine_type
        if saved.accel == "tcg" and old < new and {old, new} <= _UPGRADES.get(pinned, set()):
            return structs.replace(saved, version=here.version, machine_type=pinned)
    raise cannot_restore(title, f"it was saved by {needed}, and this is {here}")


def version(program: str) -> str:
    if (key := stamp(Path(program))) not in _versions:
        banner = tools.run([program, "--version"]).decode(errors="replace")
        if not (found := re.search(r"\d+\.\d+\.\d+", banner)):
            raise SandboxError(f"{program} --version gives no version: {banner[:80]!r}")
        _versions[key] = found[0]
    return _versions[key]
