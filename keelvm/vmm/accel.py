"""Choosing between KVM and emulation."""

import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from keelvm_build.architectures import HOST, Arch

from . import qemu

_PROBE_TIMEOUT = 5


@cache
def kvm_problem() -> str | None:
    """Why KVM cannot be used, if it cannot. /dev/kvm may well open and still run no guest."""
    if HOST.kvm_flags and {*HOST.kvm_flags}.isdisjoint(Path("/proc/cpuinfo").read_text().split()):
        return "this CPU offers no hardware virtualization"
    if not os.path.exists("/dev/kvm"):
        return "there is no /dev/kvm"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "/dev/kvm is not open to you; join the group kvm"
    if not qemu.is_installed():
        return None  # A host with only Firecracker, which will say so if it cannot run.
    return None if runs_a_guest("kvm") else "/dev/kvm opens, but a test guest did not run"


def host_cpu() -> str:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = re.findall(rf"^(?:{'|'.join(HOST.cpu_fields)})\s*: (.*)", first, re.MULTILINE)
    return "/".join(fields)


def runs_a_guest(accel: str, arch: Arch = HOST) -> bool:
    board = arch.board
    code, options, exit_code = board.probe
    with tempfile.NamedTemporaryFile() as firmware:
        firmware.write(code)
        firmware.flush()
        command = [qemu.program(arch), "-nodefaults", "-display", "none", "-accel", accel]
        command += ["-machine", f"{board.type},{board.options}", "-m", "8", "-bios", firmware.name]
        command += ["-cpu", "host" if accel == "kvm" else board.emulated_cpu, *options]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT)
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == exit_code
