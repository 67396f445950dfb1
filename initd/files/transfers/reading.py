"""Streaming one file to the host."""

import errno
import os
import stat

from vsock_rpc.disk.staging import naming
from vsock_rpc.wire import frames
from vsock_rpc.wire.errors import Conflict, os_error
from vsock_rpc.wire.files import Opened, Read
from vsock_rpc.wire.frames import Kind

from ...linux import mount_views, syscalls
from ...linux.accounts import Account
from .downloads import Batches

_BATCH = 1 << 20
# proc, sysfs, cgroup2, debugfs and tracefs: their files are made up anew for each reader.
_KERNEL_FILESYSTEMS = {0x9FA0, 0x62656572, 0x63677270, 0x64626720, 0x74726163}


def is_stored(fd: int, status: os.stat_result) -> bool:
    """Whether this is ordinary content, and not a device or a kernel setting."""
    if status.st_blocks or not stat.S_ISREG(status.st_mode):  # The kernel's files have no blocks.
        return stat.S_ISREG(status.st_mode)
    return syscalls.filesystem_magic(fd) not in _KERNEL_FILESYSTEMS


def refuse_fifo(status: os.stat_result, path: bytes) -> None:
    # Opening one would wake the job at its other end, and its bytes could not be sent again.
    if stat.S_ISFIFO(status.st_mode):
        raise os_error(errno.EINVAL, "open", path, "Is a FIFO, which only a job can open")


def read_batches(call: Read, account: Account) -> Batches:
    path = account.resolve(call.path)
    with naming(path):
        refuse_fifo(os.stat(path), path)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            mount_views.refuse_process_memory(fd, path)
            opened = _describe(fd, path)
            if call.version not in (None, opened.version):
                raise Conflict(f"{os.fsdecode(path)} changed while it was being read")
            if call.offset:
                os.lseek(fd, call.offset, os.SEEK_SET)
            batch = [frames.encode(Kind.EVENT, opened)]
            left = float("inf") if call.length is None else call.length
            room = _BATCH
            while left and (data := os.read(fd, int(min(left, room)))):
                batch += frames.header(Kind.DATA, len(data)), data
                left -= len(data)
                if not (room := room - len(data)):
                    yield batch
                    batch, room = [], _BATCH
        finally:
            os.close(fd)
    yield batch


def _describe(fd: int, path: bytes) -> Opened:
    status = os.fstat(fd)
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR, "open", path)
    if is_stored(fd, status):
        version = f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    else:
        version = os.urandom(8).hex()  # A second read would give other bytes.
    return Opened(status.st_size, stat.S_IMODE(status.st_mode), version)
