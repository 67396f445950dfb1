"""The kernel's filesystems, the root, and leaving the disk clean."""

import errno
import fcntl
import os
from contextlib import suppress

from harness_loader import disks as harness_disks
from harness_loader.disks import Harness

from .. import linux
from ..linux import MS_MOVE, MS_NOATIME, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from . import disks
from .settings import BootError, Settings

CGROUPS = "/sys/fs/cgroup"

_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
_EARLY = (
    ("/proc", "proc", _INERT, ""),
    ("/sys", "sysfs", _INERT, ""),
    ("/dev", "devtmpfs", MS_NOSUID, "mode=755"),
)
_LATE = (
    ("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"),
    ("/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"),
    ("/run", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755"),
    ("/run/lock", "tmpfs", _INERT, "mode=1777,size=5m"),
    # Without nsdelegate, a job could raise its own limits from a namespace.
    (CGROUPS, "cgroup2", _INERT, "nsdelegate"),
)
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}
# Part of the stored format. Without these, renaming a folder fails and hard links split.
_OVERLAY = "redirect_dir=on,index=on,xino=on"
_FIFREEZE = 0xC0045877


class Root:
    """The persistent disk, by a descriptor: under an overlay no path leads to it."""

    def __init__(self) -> None:
        self._fd: int | None = None

    def assemble(self, settings: Settings) -> list[Harness]:
        """Make `/` from the disks. All are checked before the persistent one is touched."""
        found = disks.scan()
        persistent = disks.find_root(found, settings.root)
        folders = {
            disk.device: _mount_disk(disk, MS_RDONLY | MS_NODEV)
            for disk in disks.find_read_only(found, settings.disks)
        }
        harnesses = harness_disks.find(folders)
        images = sorted(folders.keys() - {harness.disk for harness in harnesses})
        if len(images) > 1:
            raise BootError(f"{' and '.join(images)} have no harness.toml; only the image may not")
        root = _mount_disk(persistent, MS_NOATIME)
        self._fd = os.open(root, os.O_RDONLY)
        _switch_to(_overlay(folders[images[0]], root) if images else root)
        return harnesses

    def settle(self) -> None:
        """Leave ext4 clean. Unlike an unmount, a freeze cannot be refused for being busy."""
        os.sync()
        if self._fd is not None:
            fcntl.ioctl(self._fd, _FIFREEZE, 0)


def mount_early() -> None:
    _mount_table(_EARLY)


def mount_late() -> None:
    _mount_table(_LATE)
    for link, target in _LINKS.items():
        os.symlink(target, link)
    with suppress(OSError):  # It is there already, or the disk is full.
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)


def mount_harness(device: str, target: str) -> None:
    linux.mount(device, target, disks.SQUASHFS, MS_RDONLY | MS_NODEV)


def _mount_table(table: tuple[tuple[str, str, int, str], ...]) -> None:
    for target, kind, flags, options in table:
        os.makedirs(target, exist_ok=True)
        linux.mount(kind, target, kind, flags, options)


def _mount_disk(disk: disks.Disk, flags: int) -> str:
    folder = disk.device.replace("/dev/", "/disks/")
    os.makedirs(folder)
    try:
        linux.mount(disk.device, folder, disk.kind, flags)
    except OSError as error:
        cause = "it is damaged" if error.errno == errno.EINVAL else error.strerror
        raise BootError(f"cannot mount the {disk.kind} on {disk.device}: {cause}") from None
    return folder


def _overlay(image: str, persistent: str) -> str:
    for folder in ("/overlay", f"{persistent}/upper", f"{persistent}/work"):
        os.makedirs(folder, exist_ok=True)
    layers = f"lowerdir={image},upperdir={persistent}/upper,workdir={persistent}/work"
    try:
        linux.mount("overlay", "/overlay", "overlay", MS_NOATIME, f"{layers},{_OVERLAY}")
    except OSError as error:
        cause = "it was made on another image" if error.errno == errno.ESTALE else error.strerror
        raise BootError(f"cannot lay the persistent disk over the image: {cause}") from None
    return "/overlay"


def _switch_to(root: str) -> None:
    """An initramfs cannot be pivoted away, so the new root is moved on top of it."""
    for target, *_ in _EARLY:
        os.makedirs(root + target, exist_ok=True)
        linux.mount(target, root + target, flags=MS_MOVE)
    os.chdir(root)
    linux.mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    os.chdir("/")
