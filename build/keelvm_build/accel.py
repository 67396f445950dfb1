"""Choosing between KVM and emulation."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from . import programs, qemu
from .architectures import HOST, Arch
from .host import tools

_PROBE_TIMEOUT = 5
# On amd64, the other flags are the kernel's own notes, which change with its version.
_INSTRUCTIONS = re.compile(
    r"(?:sse|ssse|avx|amx|apx|bmi|fma|xsave|sha|clflush|movdir|rdrand|rdseed|rdtscp|rdpid).*"
    r"|v?aes|v?pclmulqdq|gfni|f16c|adx|abm|popcnt|movbe|rtm|hle|pku|fsgsbase|clwb|la57|serialize"
)


@cache
def kvm_problem() -> str | None:
    """Why KVM cannot be used, if it cannot. /dev/kvm may well open and still run no guest."""
    if HOST.kvm_flags and {*HOST.kvm_flags}.isdisjoint(Path("/proc/cpuinfo").read_text().split()):
        return "this CPU offers no hardware virtualization"
    if not os.path.exists("/dev/kvm"):
        return "there is no /dev/kvm"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return f"/dev/kvm is not open to you. {way_to_kvm(os.stat('/dev/kvm'))}"
    has_firecracker = qemu.named_by("KEELVM_FIRECRACKER") or shutil.which("firecracker")
    if has_firecracker and not (qemu.chosen() or programs.on_host(HOST.qemu)):
        return None  # It will say so if it cannot run, and no QEMU is fetched just to ask.
    return None if runs_a_guest("kvm") else "/dev/kvm opens, but a test guest did not run"


def way_to_kvm(status: os.stat_result) -> str:
    import grp  # A remote host's client may not have it.

    for_now = f"`sudo setfacl -m u:{os.getuid()}:rw /dev/kvm`"
    if status.st_mode & 0o060 != 0o060 or not status.st_gid:
        return f"Until the next boot, this opens it: {for_now}"
    try:
        group = grp.getgrgid(status.st_gid)
    except KeyError:
        return f"In a container, start that with --group-add {status.st_gid}"
    if os.environ.get("USER") in group.gr_mem:
        return f"You have joined the group {group.gr_name} since you logged in, so log in again"
    return f"Run `sudo usermod -aG {group.gr_name} $USER` and log in again, or for now {for_now}"


def cpu_features() -> list[str]:
    """The host CPU's features that a guest's programs may have chosen to use."""
    found = re.search(r"(?m)^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())
    words = found[2].split() if found else []
    return sorted(word for word in words if not HOST.kvm_flags or _INSTRUCTIONS.fullmatch(word))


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
        command = [
            *tools.words([qemu.find(arch)]),
            "-nodefaults",
            "-display",
            "none",
            "-accel",
            accel,
        ]
        command += ["-machine", f"{board.type},{board.options}", "-m", "8", "-bios", firmware.name]
        command += ["-cpu", "host" if accel == "kvm" else board.emulated_cpu, *options]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT)
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == exit_code
