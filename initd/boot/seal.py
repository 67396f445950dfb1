"""The seal: what keeps root's jobs away from PID 1, the disks and the kernel.

docs/security.md gives the reason for each step.
"""

import os
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress

from ..linux import mount_views, syscalls
from ..linux.fds import read_file, write_setting
from ..linux.syscalls import MS_NOATIME, MS_NODEV, MS_NOSUID, MS_NOSYMFOLLOW, MS_RDONLY, MS_REC
from . import mounts
from .mounts import INERT, Stage
from .root import Layout
from .settings import RUNTIME

_FOR_JOBS = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_ADMIN": 12,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
    "SYSLOG": 34,
}
_FOR_US = {**_FOR_JOBS, "SYS_ADMIN": 21, "SYS_BOOT": 22, "SYS_TIME": 25}
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "net/tun")
_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi")
_NO_GROUP = 65534


def before_switch(layout: Layout, stage: Stage) -> None:
    _strand_kernel_helpers(stage)
    _replace_devices()
    mounts.restrict(layout.path, MS_NODEV | MS_NOATIME)
    mounts.restrict("/", MS_RDONLY)  # The mount that our own code is mapped from.
    if layout.baked:
        _read_only(layout.path + RUNTIME)


def close(stage: Stage, mount_points: Iterable[str]) -> None:
    """No thread may have started yet: each would keep what this gives up."""
    write_setting("/proc/sys/user/max_mnt_namespaces", 0)
    for name in _SETTINGS:
        with suppress(FileNotFoundError):
            _read_only(f"/proc/{name}")
    mounts.restrict("/sys", MS_RDONLY | INERT)
    mounts.restrict("/dev", MS_RDONLY | MS_NOSUID)
    _pin(stage, mount_points)
    mounts.bind("/", ours := stage.folder("view"), MS_REC)
    mounts.restrict(f"{ours}/proc", MS_RDONLY | MS_NOSYMFOLLOW | INERT)
    mount_views.enter(ours)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # To be taken with its sender.
    # No process's one group equals all three of ours, which prlimit and ptrace ask for.
    os.setresgid(0, 0, _NO_GROUP)
    for number in range(int(read_file("/proc/sys/kernel/cap_last_cap")) + 1):
        if number not in _FOR_JOBS.values():
            syscalls.drop_from_bounding_set(number)
    syscalls.keep_capabilities(_FOR_US.values())


def _strand_kernel_helpers(stage: Stage) -> None:
    """The kernel runs /sbin/modprobe and the like with all rights, in a root that it shares
    with us. It is left with an empty one."""
    root = os.open("/", os.O_RDONLY)
    os.chdir(stage.folder("empty"))
    os.chroot(".")
    syscalls.unshare(syscalls.CLONE_FS)
    mount_views.change_root(root)
    os.close(root)


def _replace_devices() -> None:
    present = {name: os.stat(path) for name in _DEVICES if os.path.exists(path := f"/dev/{name}")}
    syscalls.detach("/dev")
    syscalls.mount("tmpfs", "/dev", "tmpfs", MS_NOSUID, "mode=755")
    os.mkdir("/dev/net")
    for name, status in present.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, status.st_rdev)
        os.chmod(f"/dev/{name}", 0o666)


def _read_only(path: str) -> None:
    mounts.bind(path, path)
    mounts.restrict(path, MS_RDONLY | MS_NOSUID | MS_NODEV)


def _pin(stage: Stage, mount_points: Iterable[str]) -> None:
    """A folder that is a mount point anywhere cannot be renamed, to put another in its place."""
    parents = {
        path[:end] for path in mount_points for end in range(1, len(path)) if path[end] == "/"
    }
    mounts.bind("/", copy := stage.folder("pins"), MS_REC)
    for parent in sorted(parents):
        mounts.bind(f"{copy}{parent}", f"{copy}{parent}")
