"""Room on the persistent disk that jobs cannot use up, so that a full disk still boots.

An overlay needs a block and three inodes to mount, and the boot makes mount points. Deleting a file
of the image takes room too, for a whiteout and for copies of the folders above it. So the boot has
the whole reserve, and on a full disk it leaves a small part to the jobs. A floor is never left
to them, however often they fill the disk, and a boot that finds room makes the reserve whole.

The blocks are those that ext4 holds back on any disk, even from root. It has no such setting for
inodes, so those are empty files beside the overlay's layers, where no job can see them.
"""

import os
from contextlib import suppress

from ...linux.fds import read_file, write_setting

_INODES, _INODES_FLOOR, _INODES_FOR_JOBS = 48, 16, 4
_TO_MOUNT = 3  # Inodes.


class Reserve:
    def __init__(self, fd: int, device: str, *, under_overlay: bool) -> None:
        self._fd = fd
        self._under_overlay = under_overlay
        self._setting = f"/sys/fs/ext4/{os.path.basename(device)}/reserved_clusters"
        self._blocks = int(read_file(self._setting))

    def release(self) -> None:
        write_setting(self._setting, 0)
        if not self._under_overlay or self._free_inodes() >= _INODES:
            return
        for number in range(_INODES):
            with suppress(OSError):
                os.unlink(_spare(number), dir_fd=self._fd)
        # A disk may have been filled before it had a reserve. All of these are made again.
        expendable = [(os.rmdir, "lost+found"), (os.rmdir, "work/index")]
        if not os.path.islink(f"/proc/self/fd/{self._fd}/upper/etc"):
            expendable.insert(1, (os.unlink, "upper/etc/hostname"))
        for remove, path in expendable:
            if self._free_inodes() < _TO_MOUNT:
                with suppress(OSError):
                    remove(path, dir_fd=self._fd)

    def restore(self) -> None:
        if self._under_overlay and not os.access(_spare(_INODES - 1), os.F_OK, dir_fd=self._fd):
            with suppress(OSError):  # Not even the floor fits.
                self._take_inodes()
        beyond_jobs = os.fstatvfs(self._fd).f_bfree - self._blocks // 8
        write_setting(self._setting, min(max(beyond_jobs, self._blocks // 2), self._blocks))

    def _take_inodes(self) -> None:
        for number in range(_INODES):
            if number >= _INODES_FLOOR and self._free_inodes() <= _INODES_FOR_JOBS:
                return
            os.close(os.open(_spare(number), os.O_CREAT, 0o600, dir_fd=self._fd))
        os.mkdir("lost+found", 0o700, dir_fd=self._fd)

    def _free_inodes(self) -> int:
        return os.fstatvfs(self._fd).f_ffree


def _spare(number: int) -> str:
    """The names of the spare inodes' files. They have no folder, which would take an inode."""
    return f"reserve.{number}"
