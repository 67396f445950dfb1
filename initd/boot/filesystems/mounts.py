"""The kernel's own filesystems, and moving into a new root."""

import os
from contextlib import suppress

from ...linux import syscalls
from ...linux.syscalls import MS_BIND, MS_MOVE, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_REMOUNT
from . import run_folder, shared_memory

NO_SUID_DEV_EXEC = MS_NOSUID | MS_NODEV | MS_NOEXEC

_EARLY = (
    ("/proc", "proc", NO_SUID_DEV_EXEC, ""),
    ("/sys", "sysfs", NO_SUID_DEV_EXEC, ""),
    ("/dev", "devtmpfs", MS_NOSUID, "mode=755"),
)
_PTS = ("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")
_IN_MEMORY = (
    ("/dev", MS_NOSUID | MS_REMOUNT, "755"),
    ("/dev/shm", MS_NOSUID | MS_NODEV, "1777"),
    ("/run", MS_NOSUID | MS_NODEV, "755"),
    ("/run/lock", NO_SUID_DEV_EXEC, "1777"),
)
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


class HiddenMounts:
    """A place for our own mounts. Once the root has moved on top of it, no job can get there."""

    def __init__(self, path: str) -> None:
        syscalls.mount("tmpfs", path, "tmpfs", NO_SUID_DEV_EXEC, "mode=700")
        self._fd = os.open(path, os.O_RDONLY)

    def folder(self, name: str) -> str:
        os.makedirs(path := f"/proc/self/fd/{self._fd}/{name}", exist_ok=True)
        return path


def mount_early() -> None:
    for row in _EARLY:
        if not os.path.ismount(row[0]):  # On a baked root, the kernel has mounted /dev.
            _mount(*row)


def mount_late(jobs_memory: int, *, systemd: bool, has_image: bool) -> None:
    _mount(*_PTS)
    os.makedirs("/run", exist_ok=True)
    covered = os.open("/run", os.O_RDONLY)
    for target, flags, mode in _IN_MEMORY:
        limits = shared_memory.tmpfs_options(target, jobs_memory, systemd=systemd)
        _mount(target, "tmpfs", flags, f"mode={mode},{limits}")
    if has_image:  # On a root of the user's own, it is what an earlier system has left.
        run_folder.copy(f"/proc/self/fd/{covered}")
    os.close(covered)
    for link, target in _LINKS.items():
        os.symlink(target, link)
    with suppress(OSError):  # It is there already, or the disk is full.
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)


def mount_cgroups(target: str) -> str:
    # Without nsdelegate, a job could raise its own limits from a namespace.
    syscalls.mount("cgroup2", target, "cgroup2", NO_SUID_DEV_EXEC, "nsdelegate")
    return target


def bind(source: str, target: str, flags: int = 0) -> None:
    syscalls.mount(source, target, flags=MS_BIND | flags)


def restrict(target: str, flags: int) -> None:
    """Set the flags of this one mount, and not of its filesystem."""
    syscalls.mount("", target, flags=MS_REMOUNT | MS_BIND | flags)


def open_read_only(folder: str, hidden: HiddenMounts) -> int:
    """A descriptor on a mount of just that folder, from which `..` leads nowhere."""
    bind(folder, target := hidden.folder("detached"))
    restrict(target, syscalls.MS_RDONLY | MS_NOSUID | MS_NODEV)
    fd = os.open(target, os.O_RDONLY)
    syscalls.detach(target)
    return fd


def switch_to(root: str) -> None:
    """An initramfs cannot be pivoted away, so the new root is moved on top of it."""
    os.chdir(root)
    for target, *_ in _EARLY:
        os.makedirs("." + target, exist_ok=True)
        syscalls.mount(target, "." + target, flags=MS_MOVE)
    syscalls.mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    os.chdir("/")


def _mount(target: str, kind: str, flags: int, options: str) -> None:
    os.makedirs(target, exist_ok=True)
    syscalls.mount(kind, target, kind, flags, options)
