"""New content that appears under its name whole, or not at all."""

import errno
import os
from contextlib import suppress


class StagedFile:
    """A file with no name yet, in the folder `dir_fd`. A crash leaves nothing behind."""

    def __init__(self, dir_fd: int, mode: int) -> None:
        self._dir_fd = dir_fd
        self._temporary: bytes | None = None
        try:
            self.fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=dir_fd)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # As on NFS, FUSE and FAT.
                raise
            name = temporary_name()
            self.fd = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=dir_fd)
            self._temporary = name

    def publish(self, name: bytes) -> None:
        folder = self._dir_fd
        if self._temporary is None:
            with suppress(FileExistsError):
                os.link(f"/proc/self/fd/{self.fd}", name, dst_dir_fd=folder)
                return
            temporary = temporary_name()  # A link cannot replace a name; only a rename can.
            os.link(f"/proc/self/fd/{self.fd}", temporary, dst_dir_fd=folder)
            self._temporary = temporary
        os.rename(self._temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        self._temporary = None

    def close(self) -> None:
        os.close(self.fd)
        if self._temporary is not None:
            os.unlink(self._temporary, dir_fd=self._dir_fd)


def temporary_name() -> bytes:
    return b".keelvm-" + os.urandom(8).hex().encode()


def write_all(fd: int, data: bytes | memoryview) -> None:
    while data:
        data = memoryview(data)[os.write(fd, data) :]


def sync_folder(dir_fd: int) -> None:
    """`dir_fd` may be an O_PATH descriptor, which cannot be synced itself."""
    fd = os.open(".", os.O_RDONLY, dir_fd=dir_fd)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
