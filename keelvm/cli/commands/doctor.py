"""`keelvm doctor`: what this machine has, and what it lacks."""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from keelvm_build import architectures, cache, debian, disks, ext4, updates
from keelvm_build.architectures import HOST
from keelvm_build.host import namespaces, tools
from keelvm_build.host.tools import BuildError
from keelvm_build.images import making
from vsock_rpc.internal import format_size

from ... import home
from ...errors import SandboxError
from ...vmm import accel, choice, firecracker, layers, qemu
from ...vmm.machine import series
from .. import params
from ..output import show_json, show_table

_OLDEST_QEMU = (7, 2)
_ROOM = 2 << 30
_OLD_DAYS = 30


class Finding(NamedTuple):
    status: str  # "ok", "note" or "problem".
    detail: str


@click.command()
@params.json_option
def doctor(as_json: bool) -> int:
    """Check that this machine can build and boot sandboxes."""
    checks: dict[str, Callable[[], Finding]] = {"machine": _machine, "QEMU": _qemu, "KVM": _kvm}
    checks |= {"Firecracker": _firecracker, "user ids": _user_ids}
    checks |= {name: partial(_tool, name) for name in tools.PACKAGES if "qemu" not in name}
    checks |= {"Debian's keys": _keyring, "images": _images, "disks": _disks, "TMPDIR": _temporary}
    checks |= {"snapshots": _snapshots}
    checks |= {"KEELVM_HOME": partial(_folder, home.root())}
    checks |= {"KEELVM_CACHE": _cache, "cache age": _cache_age}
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
    if name != f"Linux {HOST.machine}":
        names = " or ".join(architectures.BY_NAME)
        return Finding("problem", f"{name}; only Linux on {names} runs sandboxes")
    return Finding("ok", name)


def _qemu() -> Finding:
    if not qemu.is_installed() and firecracker.program() and not accel.kvm_problem():
        return Finding("note", "not installed, and not needed beside Firecracker")
    program = qemu.program()
    version = choice.version(program)
    title = f"{version} at {program}"

    def offers(option: str, name: str, query: str = "help") -> bool:
        # A QEMU without seccomp fails here, and says so.
        probe = [program, "-sandbox", qemu.SECCOMP, "-nodefaults", "-display", "none"]
        probe += [] if option == "-machine" else ["-machine", HOST.board.type]
        return name in re.findall(r"[\w.-]+", tools.run([*probe, option, query]).decode())

    if series(version) < _OLDEST_QEMU:
        return Finding("problem", f"{title}; 7.2 or later is needed")
    if not offers("-machine", HOST.board.type):
        return Finding("problem", f"{title} has no machine type {HOST.board.type}")
    # To list every device, QEMU would load all its modules, and one stale module aborts it.
    if not offers("-device", qemu.VSOCK_DRIVER, f"{qemu.VSOCK_DRIVER},help"):
        return Finding("problem", f"{title} has no device {qemu.VSOCK_DRIVER}")
    if not accel.runs_a_guest("tcg"):
        return Finding("problem", f"{title} did not run a test guest")
    if not offers("-netdev", "user"):
        return Finding("note", f"{title} has no user networking, which --net nat needs")
    return Finding("ok", title)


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
    namespaces.check_user_ids()
    return Finding("ok", "you have subordinate ids" if os.geteuid() else "root needs no others")


def _keyring() -> Finding:
    debian.check_keyring()
    if not any(map(shutil.which, ("gpgv", "sqv"))):
        return Finding("problem", "apt cannot check signatures. On Debian: apt install gpgv")
    return Finding("ok", str(debian.KEYRING))


def _images() -> Finding:
    """A trial, since squashfs-tools may be too old, or built without lz4."""
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "root")).joinpath("bin").mkdir(parents=True)
        (root / "bin/sh").touch()
        making.build(making.Recipe(str(root)), image := Path(scratch, "image"))
        disks.check_image(image)
    return Finding("ok", "built a test image")


def _disks() -> Finding:
    with tempfile.TemporaryDirectory() as scratch:
        ext4.create(Path(scratch, "disk"), 256 << 20)
    return Finding("ok", "formatted a test disk")


def _snapshots() -> Finding:
    """Whether a snapshot or a fork shares the disk, or has to copy it."""
    uses_firecracker = firecracker.program() and not accel.kvm_problem()
    if not uses_firecracker and layers.can_make():
        return Finding("ok", "disks are shared, as layers")
    if _has_reflinks(_nearest(home.root())):
        return Finding("ok", "disks are shared, by reflinks")
    if uses_firecracker:
        advice = "Firecracker needs them to share one, so use XFS or Btrfs, or --vmm qemu"
    else:
        advice = "QEMU shares one if it has qemu-img. On Debian: apt install qemu-utils"
    return Finding("note", f"KEELVM_HOME has no reflinks, so each copies the whole disk: {advice}")


def _has_reflinks(folder: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (file := Path(scratch, "file")).write_bytes(b"data")
        tools.run(["cp", "--reflink=always", file, copy := Path(scratch, "copy")], fine=(0, 1))
        return copy.exists() and copy.read_bytes() == b"data"


def _temporary() -> Finding:
    namespaces.check_temporary_folder()
    return _folder(Path(tempfile.gettempdir()))


def _cache() -> Finding:
    if os.statvfs(_nearest(cache.folder())).f_flag & os.ST_NOEXEC:
        return Finding("problem", f"{cache.folder()} is mounted noexec, and builds run from it")
    return _folder(cache.folder())


def _cache_age() -> Finding:
    if (seconds := updates.age()) is None:
        return Finding("ok", "nothing is downloaded yet")
    days = int(seconds // 86400)
    detail = f"Debian's packages were downloaded {days} day{'s' * (days != 1)} ago"
    if days < _OLD_DAYS:
        return Finding("ok", detail)
    return Finding("note", f"{detail}: `keelvm prune --refresh` gets their updates")


def _nearest(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _tool(name: str) -> Finding:
    if name == "sqfs2tar" and not shutil.which(name):
        return Finding("note", f"a Dockerfile's build needs it: apt install {tools.PACKAGES[name]}")
    return Finding("ok", tools.find(name))


def _folder(path: Path) -> Finding:
    nearest = _nearest(path)
    if not os.access(nearest, os.W_OK):
        return Finding("problem", f"{nearest} is not writable")
    free = shutil.disk_usage(nearest).free
    return Finding("ok" if free >= _ROOM else "note", f"{path}, {format_size(free)} free")
