"""Small helpers for raw descriptors and the kernel's little files."""

import errno
import os

from vsock_rpc.wire.errors import os_error


def read_file(path: str | bytes, *, dir_fd: int | None = None, limit: int = 16 << 20) -> bytes:
    """Never blocks on a FIFO or runs on with a device, which a job may have put at `path`."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=dir_fd)
    try:
        data = bytearray()
        while piece := os.read(fd, 16 << 10):
            data += piece
            if len(data) > limit:
                raise os_error(errno.EFBIG, "read", path)
        return bytes(data)
    finally:
        os.close(fd)


def write_setting(path: str, value: object, *, dir_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
