"""Choosing between KVM and emulation."""

import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from . import qemu

# At the reset vector: mov al, 0x20; out 0xf4, al. QEMU's exit device turns that into 0x41.
_FIRMWARE = bytes(0xFFF0) + b"\xb0\x20\xe6\xf4".ljust(16, b"\xf4")
_PROBE_TIMEOUT = 5


@cache
def kvm_problem() -> str | None:
    """Why KVM cannot be used, if it cannot. /dev/kvm may well open and still run no guest."""
    if not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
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
    fields = re.findall(r"^(?:vendor_id|cpu family|model)\s*: (.*)", first, re.MULTILINE)
    return "/".join(fields)


def runs_a_guest(accel: str) -> bool:
    with tempfile.NamedTemporaryFile() as firmware:
        firmware.write(_FIRMWARE)
        firmware.flush()
        command = [qemu.program(), "-nodefaults", "-display", "none", "-accel", accel, "-m", "8"]
        command += ["-bios", firmware.name, "-device", "isa-debug-exit,iobase=0xf4"]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT)
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == 0x41
