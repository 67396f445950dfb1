"""`keelvm doctor`: what this machine has, and what it lacks."""

import getpass
import os
import platform
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from keelvm_build import cache
from keelvm_build.host import tools
from keelvm_build.host.tools import BuildError
from vsock_rpc.internal import format_size

from ... import home
from ...errors import SandboxError
from ...vmm import accel, choice, firecracker
from .. import params
from ..output import show_json, show_table

_OLDEST_QEMU = (7, 2)
_ROOM = 2 << 30


class Finding(NamedTuple):
    status: str  # "ok", "note" or "problem".
    detail: str


@click.command()
@params.json_option
def doctor(as_json: bool) -> int:
    """Check that this machine can build and boot sandboxes."""
    checks: dict[str, Callable[[], Finding]] = {"machine": _machine, "QEMU": _qemu, "KVM": _kvm}
    checks |= {"Firecracker": _firecracker, "user ids": _user_ids}
    checks |= {name: partial(_tool, name) for name in tools.PACKAGES if name != accel.QEMU}
    checks |= {"KEELVM_HOME": partial(_folder, home.root())}
    checks |= {"KEELVM_CACHE": partial(_folder, cache.folder())}
    found = {name: _attempt(check) for name, check in checks.items()}
    if as_json:
        show_json({name: finding._asdict() for name, finding in found.items()})
    else:
        show_table(("CHECK", "STATUS", "DETAIL"), [(name, *row) for name, row in found.items()])
    return int(any(finding.status == "problem" for finding in found.values()))


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except (BuildError, SandboxError, OSError) as error:
        return Finding("problem", str(error))


def _machine() -> Finding:
    name = f"{platform.system()} {platform.machine()}"
    if name != "Linux x86_64":
        return Finding("problem", f"{name}; only Linux on x86-64 is supported")
    return Finding("ok", name)


def _qemu() -> Finding:
    if not shutil.which(accel.QEMU) and firecracker.program() and not accel.kvm_problem():
        return Finding("note", "not installed, and not needed beside Firecracker")
    banner = tools.run([accel.QEMU, "--version"]).decode().partition("\n")[0]
    if tuple(map(int, re.findall(r"\d+", banner)[:2])) < _OLDEST_QEMU:
        return Finding("problem", f"{banner}; 7.2 or later is needed")
    if not accel.runs_a_guest("tcg"):
        return Finding("problem", f"{banner} did not run a test guest")
    return Finding("ok", banner)


def _kvm() -> Finding:
    problem = accel.kvm_problem()
    return Finding("note", f"guests are emulated: {problem}") if problem else Finding("ok", "works")


def _firecracker() -> Finding:
    if not (program := firecracker.program()):
        return Finding("note", "not on PATH or in KEELVM_FIRECRACKER, so QEMU is used")
    version = choice.version(program)
    if fault := firecracker.VSOCK_FAULTS.get(version):
        return Finding("problem", f"in {version}, {fault}: use another version")
    if accel.kvm_problem():
        return Finding("note", f"{version} at {program} is not used without KVM")
    return Finding("ok", f"{version} at {program}")


def _user_ids() -> Finding:
    """Without root, mmdebstrap installs packages in a user namespace."""
    if not os.geteuid():
        return Finding("ok", "root needs no others")
    if not shutil.which("newuidmap"):
        return Finding("problem", "newuidmap is not installed. On Debian: apt install uidmap")
    owners = {line.partition(":")[0] for line in Path("/etc/subuid").read_text().splitlines()}
    if owners.isdisjoint({getpass.getuser(), str(os.geteuid())}):
        return Finding("note", "/etc/subuid has no range for you, which Debian images need")
    return Finding("ok", "/etc/subuid has a range for you")


def _tool(name: str) -> Finding:
    return Finding("ok", tools.find(name))


def _folder(path: Path) -> Finding:
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        return Finding("problem", f"{nearest} is not writable")
    free = shutil.disk_usage(nearest).free
    return Finding("ok" if free >= _ROOM else "note", f"{path}, {format_size(free)} free")
