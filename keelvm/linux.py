"""What `os` lacks, at least in a Python that was built against an old glibc, such as conda's."""

import ctypes
import os
import re
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD = -100
_MFD_CLOEXEC = 1
_RENAME_EXCHANGE = 2
_SYS_PIDFD_OPEN = 434  # On every architecture. glibc has a function for it only from 2.36.


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def exchange(one: Path, other: Path) -> None:
    """Swap the names of two files or folders, in one step."""
    paths = [(_AT_FDCWD, os.fsencode(path)) for path in (one, other)]
    _checked(_libc.renameat2(*paths[0], *paths[1], _RENAME_EXCHANGE))


def path_of(fd: int) -> str:
    """A path by which another process can open a file that this one holds."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def free_memory() -> int:
    return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
