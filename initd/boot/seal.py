"""The seal: what keeps root's jobs away from PID 1, the disks and the kernel.

It is applied in two steps, `before_switch` and `after_switch`, around the move into the new root.

Invariants, once both have run:
- No job can gain a capability outside _JOB_CAPABILITIES, so none can mount, load a module, make
  a device, reboot or set the clock.
- No job can stop or trace PID 1, or change its limits or its code.
- No path leads to a disk's device, a cgroup that takes processes, or a kernel setting to write.
- The folders above a harness cannot be renamed.
- A helper program that the kernel would run is not found.
- PID 1 reaches the jobs' files through mounts of its own: see `linux.mount_views`.

Capabilities belong to a thread, so both steps must run before any thread or job starts.
docs/security.md gives the reason for each rule.
"""

import os
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress

from ..linux import mount_views, syscalls
from ..linux.fds import read_file, write_setting
from ..linux.syscalls import MS_NOATIME, MS_NODEV, MS_NOSUID, MS_NOSYMFOLLOW, MS_RDONLY, MS_REC
from .filesystems import mounts
from .filesystems.mounts import NO_SUID_DEV_EXEC, HiddenMounts
from .filesystems.root import Layout
from .settings import RUNTIME

_JOB_CAPABILITIES = {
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
_INIT_CAPABILITIES = {**_JOB_CAPABILITIES, "SYS_ADMIN": 21, "SYS_BOOT": 22, "SYS_TIME": 25}
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "net/tun")
_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi")
_NO_GROUP = 65534
_CGROUPS = "/sys/fs/cgroup"


def before_switch(layout: Layout, hidden: HiddenMounts) -> None:
    _confine_kernel_helpers(hidden)
    _replace_devices()
    mounts.restrict(layout.path, MS_NODEV | MS_NOATIME)
    mounts.restrict("/", MS_RDONLY)  # The mount that our own code is mapped from.
    if layout.baked:
        _read_only(layout.path + RUNTIME)


def after_switch(hidden: HiddenMounts, mount_points: Iterable[str]) -> None:
    write_setting("/proc/sys/user/max_mnt_namespaces", 0)
    for name in _SETTINGS:
        with suppress(FileNotFoundError):
            _read_only(f"/proc/{name}")
    mounts.restrict("/sys", MS_RDONLY | NO_SUID_DEV_EXEC)
    mounts.restrict("/dev", MS_RDONLY | MS_NOSUID)
    _prevent_renames(hidden, mount_points)
    mounts.bind("/", ours := hidden.folder("view"), MS_REC)
    mounts.restrict(f"{ours}/proc", MS_RDONLY | MS_NOSYMFOLLOW | NO_SUID_DEV_EXEC)
    mount_views.enter(ours)

    # Blocked, it can be read with sigwaitinfo, which tells Ctrl-Alt-Del from a job's kill.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    # prlimit and ptrace need the caller's group to equal all three of ours, so make them differ.
    os.setresgid(0, 0, _NO_GROUP)
    for number in range(int(read_file("/proc/sys/kernel/cap_last_cap")) + 1):
        if number not in _JOB_CAPABILITIES.values():
            syscalls.drop_from_bounding_set(number)
    syscalls.keep_capabilities(_INIT_CAPABILITIES.values())


def show_limits(cgroups: str, shown: str) -> None:
    """Have runtimes find a job's limits where they look: at its cgroup's path in /sys/fs/cgroup.

    A real folder of a cgroup would let another job start a child in it, so `shown` has copies.
    """
    # They go by this mount's entry in mountinfo. The next one covers it.
    mounts.bind(cgroups, _CGROUPS)
    mounts.restrict(_CGROUPS, MS_RDONLY | NO_SUID_DEV_EXEC)
    # They also check the folder's filesystem. A cgroup that hands out memory takes no process.
    os.makedirs(f"{cgroups}/closed/jobs")
    write_setting(f"{cgroups}/closed/cgroup.subtree_control", "+memory")
    for source, target in ((f"{cgroups}/closed", _CGROUPS), (shown, f"{_CGROUPS}/jobs")):
        mounts.bind(source, target)
        mounts.restrict(target, MS_RDONLY | NO_SUID_DEV_EXEC)


def _confine_kernel_helpers(hidden: HiddenMounts) -> None:
    """Leave the kernel an empty root in which to look for /sbin/modprobe and the like.

    It runs them with every capability, in a root that it shares with us until we unshare it.
    """
    root = os.open("/", os.O_RDONLY)
    os.chdir(hidden.folder("empty"))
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


def _prevent_renames(hidden: HiddenMounts, mount_points: Iterable[str]) -> None:
    """A folder that is a mount point anywhere cannot be renamed, to put another in its place."""
    parents = {
        path[:end] for path in mount_points for end in range(1, len(path)) if path[end] == "/"
    }
    mounts.bind("/", copy := hidden.folder("pins"), MS_REC)
    for parent in sorted(parents):
        mounts.bind(f"{copy}{parent}", f"{copy}{parent}")
