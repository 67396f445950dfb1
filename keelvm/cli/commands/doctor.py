"""`keelvm doctor`: what this machine has, and what keelvm brings itself."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from keelvm_build import accel, architectures, bundles, cache, programs, qemu, updates
from keelvm_build.architectures import HOST
from keelvm_build.host import sparse
from keelvm_build.host.tools import BuildError, Program
from keelvm_build.images import packages
from vsock_rpc.internal import format_size

from ... import home
from ...errors import SandboxError
from ...vmm import firecracker, remapping, virtiofs
from .. import params
from ..output import show_json, show_table

_ROOM = 2 << 30
_OLD_DAYS = 30


class Finding(NamedTuple):
    status: str  # "ok", "note" or "problem".
    detail: str


@click.command()
@params.json_option
def doctor(as_json: bool) -> int:
    """Check that this machine can build and boot sandboxes. It fetches what it has to try."""
    checks: dict[str, Callable[[], Finding]] = {"machine": _machine, "QEMU": _qemu, "KVM": _kvm}
    checks |= {"Firecracker": _firecracker, "images": _images, "mounts": _mounts}
    checks |= {"snapshots": _snapshots, "memory": _memory}
    ours = (name for name, package in programs.PACKAGES.items() if package != "qemu-user")
    checks |= {name: partial(_program, name) for name in ours}
    checks |= {"TMPDIR": partial(_folder, Path(tempfile.gettempdir()))}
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
    path = qemu.chosen() or programs.on_host(HOST.qemu)
    if not path and firecracker.program() and not accel.kvm_problem():
        return Finding("ok", "fetched when it is needed beside Firecracker")
    problem = qemu.problem(path) if path else ""
    if problem and qemu.chosen():
        return Finding("problem", problem)
    version = qemu.version(program := qemu.find())
    title = f"{version}, {_own(qemu.package(HOST), problem) if program.loader else f'at {path}'}"
    if not accel.runs_a_guest("tcg"):
        return Finding("problem", f"{title}, did not run a test guest")
    is_stale = program.loader and (bundles.age(qemu.package(HOST)) or 0) > bundles.STALE
    return (
        Finding("note", f"{title}: run `keelvm prune --refresh`")
        if is_stale
        else Finding("ok", title)
    )


def _kvm() -> Finding:
    problem = accel.kvm_problem()
    return Finding("note", f"guests are emulated: {problem}") if problem else Finding("ok", "works")


def _firecracker() -> Finding:
    if not (program := firecracker.program()):
        return Finding("note", "not on PATH or in KEELVM_FIRECRACKER, so QEMU is used")
    version = qemu.version(Program(program))
    if fault := firecracker.VSOCK_FAULTS.get(version):
        return Finding("problem", f"in {version}, {fault}: use another version")
    if accel.kvm_problem():
        return Finding("note", f"{version} at {program} is not used without KVM")
    return Finding("ok", f"{version} at {program}")


def _images() -> Finding:
    if not (problem := packages.native_problem()):
        return Finding("ok", "Debian's packages are installed by this host's mmdebstrap")
    status = "note" if accel.kvm_problem() else "ok"
    return Finding(status, f"Debian's packages are installed in a VM, since {problem}")


def _mounts() -> Finding:
    """The real server starts in its confinement, and ends once its client has hung up."""
    try:
        with cache.scratch() as folder:
            virtiofs.try_out(virtiofs.command(str(folder), (0, 0), read_only=True))
    except (BuildError, SandboxError) as error:
        return Finding("note", f"-v does not work: {error}")
    return Finding("ok", f"keelvm's own virtiofsd, confined by {virtiofs.confinement()}")


def _snapshots() -> Finding:
    """Whether a snapshot or a fork shares the disk, or has to copy it."""
    if not firecracker.program() or accel.kvm_problem():
        return Finding("ok", "disks are shared, as layers")
    folder = _nearest(home.root())
    with tempfile.TemporaryFile(dir=folder) as file, tempfile.TemporaryFile(dir=folder) as copy:
        os.write(file.fileno(), b"data")
        if sparse.reflink(file.fileno(), copy.fileno()):
            return Finding("ok", "disks are shared, by reflinks")
    advice = "Firecracker needs them to share one, so use XFS or Btrfs, or --vmm qemu"
    return Finding("note", f"KEELVM_HOME has no reflinks, so each copies the whole disk: {advice}")


def _memory() -> Finding:
    if problem := remapping.problem(_nearest(home.root())):
        return Finding("note", f"under QEMU, each copy has all of its own, since {problem}")
    return Finding("ok", "copies share the pages that they have not changed")


def _program(name: str) -> Finding:
    problem = programs.problem(name, path) if (path := programs.on_host(name)) else ""
    return Finding("ok", path if path and not problem else _own(programs.PACKAGES[name], problem))


def _own(package: str, reason: str) -> str:
    seconds = bundles.age(package)
    when = "fetched at its first use" if seconds is None else f"checked {_days(seconds)} ago"
    return f"keelvm's own, from Debian's {package}, {when}" + (reason and f", since {reason}")


def _cache() -> Finding:
    if os.statvfs(_nearest(cache.folder())).f_flag & os.ST_NOEXEC:
        return Finding("problem", f"{cache.folder()} is mounted noexec, and programs run from it")
    return _folder(cache.folder())


def _cache_age() -> Finding:
    if (seconds := updates.age()) is None:
        return Finding("ok", "nothing is downloaded yet")
    detail = f"Debian's packages were downloaded {_days(seconds)} ago"
    if seconds < _OLD_DAYS * 86400:
        return Finding("ok", detail)
    return Finding("note", f"{detail}: `keelvm prune --refresh` gets their updates")


def _days(seconds: float) -> str:
    return f"{(days := int(seconds // 86400))} day{'s' * (days != 1)}"


def _nearest(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _folder(path: Path) -> Finding:
    nearest = _nearest(path)
    if not os.access(nearest, os.W_OK):
        return Finding("problem", f"{nearest} is not writable")
    free = shutil.disk_usage(nearest).free
    return Finding("ok" if free >= _ROOM else "note", f"{path}, {format_size(free)} free")
