"""Making `/` from the disks, and leaving the persistent one clean."""

import errno
import fcntl
import os
import struct
from typing import NamedTuple

import msgspec

from harness_loader import disks as harness_disks
from harness_loader import image
from harness_loader.disks import Harness

from ... import console
from ...files.comparing import Layers
from ...linux import syscalls
from ...linux.fds import read_file
from ...linux.syscalls import MS_NOATIME, MS_NODEV, MS_RDONLY, MS_REMOUNT
from ..settings import RUNTIME, BootError, Settings
from . import disks, mounts
from .disks import Disk
from .mounts import HiddenMounts
from .reserve import Reserve

# Part of the stored format. Without these, renaming a folder fails and hard links split.
_OVERLAY = "redirect_dir=on,index=on,xino=on"
# After an error the disk takes no more writes, and is marked for a check at the next boot.
# To prefetch the bitmaps would take 96 MB of RAM for each TB, from each copy of a saved guest.
_EXT4 = "discard,errors=remount-ro,no_prefetch_block_bitmaps"
_IN_MEMORY = (0x858458F6, 0x01021994)  # ramfs and tmpfs.
_FIFREEZE = 0xC0045877
_RESIZE = 0x40086610
_REPAIRED = (0, 1, 2, 3)  # e2fsck's exit codes that leave a sound filesystem.


class Layout(NamedTuple):
    path: str  # What will become `/`.
    baked: bool
    layers: Layers | None  # If there is an image.
    defaults: image.Defaults
    harnesses: list[Harness]
    folders: dict[str, str]  # Where each read-only disk is mounted.
    reserve: Reserve  # Released, and to be restored before any job starts.


class Root:
    """The persistent disk, by a descriptor: under an overlay no path leads to it."""

    def __init__(self) -> None:
        self._fd: int | None = None

    def assemble(self, settings: Settings, hidden: HiddenMounts) -> Layout:
        """All disks are checked before the persistent one is touched."""
        found = disks.scan()
        baked = syscalls.filesystem_magic(top := os.open("/", os.O_RDONLY)) not in _IN_MEMORY
        os.close(top)
        persistent = disks.find_mounted(found) if baked else disks.find_root(found, settings.root)
        folders = {
            disk.device: _mount(disk, hidden, MS_RDONLY | MS_NODEV)
            for disk in disks.find_read_only(found, settings.disks)
        }
        harnesses = harness_disks.find(folders)
        images = sorted(folders.keys() - {harness.disk for harness in harnesses})
        if len(images) > (not baked):
            rule = "a baked root takes no image" if baked else "only the image may lack one"
            raise BootError(f"there is no harness.toml on {' or '.join(images)}, and {rule}")
        if baked:
            if persistent.damaged:
                console.log(f"{persistent.device} needs e2fsck, which only an initramfs can run")
            syscalls.mount("", "/", flags=MS_REMOUNT | MS_NOATIME, options=_EXT4)
            mounts.bind("/", path := hidden.folder("root"))
        else:
            _repair(persistent)
            path = _mount(persistent, hidden, MS_NOATIME, _EXT4)
        self._fd = os.open(path, os.O_RDONLY)
        reserve = Reserve(self._fd, persistent.device, under_overlay=bool(images))
        reserve.release()
        _grow(self._fd, persistent)
        defaults = _read_defaults(folders[images[0]] if images else path)
        layers = None
        if images:
            lower, upper = folders[images[0]], f"{path}/upper"
            path = _overlay(lower, path, hidden)
            layers = Layers(*(mounts.open_read_only(one, hidden) for one in (path, lower, upper)))
        return Layout(path, baked, layers, defaults, harnesses, folders, reserve)

    def freeze(self) -> None:
        """Leave ext4 clean. Unlike an unmount, a freeze cannot be refused for being busy."""
        os.sync()
        if self._fd is not None:
            fcntl.ioctl(self._fd, _FIFREEZE, 0)


def _mount(disk: Disk, hidden: HiddenMounts, flags: int, options: str = "") -> str:
    folder = hidden.folder(os.path.basename(disk.device))
    try:
        syscalls.mount(disk.device, folder, disk.kind, flags, options)
    except OSError as error:
        cause = _cause(error, errno.EINVAL, "it is damaged, or has a feature that the kernel lacks")
        raise BootError(f"cannot mount the {disk.kind} on {disk.device}: {cause}") from None
    return folder


def _repair(disk: Disk) -> None:
    """A crash needs no check: the kernel replays the journal."""
    if disk.damaged:
        console.log(f"{disk.device} is marked as damaged: checking it")
        pid = os.posix_spawn(f"{RUNTIME}/e2fsck", ["e2fsck", "-fy", disk.device], {})
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) not in _REPAIRED:
            raise BootError(f"{disk.device} is damaged, and e2fsck gave up with code {code}")
        console.log(f"{disk.device} has been checked")


def _grow(fd: int, disk: Disk) -> None:
    if disk.spare:
        blocks = disk.size // os.fstatvfs(fd).f_frsize
        try:
            fcntl.ioctl(fd, _RESIZE, struct.pack("Q", blocks))
        except OSError as error:  # Its user must still get at the files.
            console.log(f"cannot grow the ext4 on {disk.device}: {error.strerror}")


def _read_defaults(root: str) -> image.Defaults:
    try:
        return msgspec.json.decode(read_file(f"{root}/{image.PATH}"), type=image.Defaults)
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        console.log(f"ignoring /{image.PATH}: {error}")
    return image.Defaults()


def _overlay(lower: str, persistent: str, hidden: HiddenMounts) -> str:
    for name in ("upper", "work"):
        os.makedirs(f"{persistent}/{name}", exist_ok=True)
    layers = f"lowerdir={lower},upperdir={persistent}/upper,workdir={persistent}/work"
    target = hidden.folder("root")
    try:
        syscalls.mount("overlay", target, "overlay", MS_NOATIME, f"{layers},{_OVERLAY}")
    except OSError as error:
        cause = _cause(error, errno.ESTALE, "it was made on another image")
        raise BootError(f"cannot lay the persistent disk over the image: {cause}") from None
    return target


def _cause(error: OSError, code: int, meaning: str) -> str | None:
    known = {code: meaning, errno.ENODEV: "the kernel has no driver for that"}
    return known.get(error.errno or 0, error.strerror)
