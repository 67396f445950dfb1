"""Under the seal, PID 1 sees the jobs' files through mounts of its own.

There /proc is read-only and its links lead nowhere, so no path that a job has prepared can take
one of our threads to our own program or descriptors.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from vsock_rpc.disk import staging
from vsock_rpc.wire.errors import os_error

from . import syscalls

_ST_NOSYMFOLLOW = 0x2000

_roots: list[int] = []  # The jobs', then ours.


def enter(ours: str) -> None:
    staging.own_process = os.open("/proc/self", os.O_PATH)
    _roots.extend(os.open(path, os.O_RDONLY) for path in ("/", ours))
    change_root(_roots[1])


def as_jobs_see_it() -> AbstractContextManager[None]:
    return rooted_at(_roots[0]) if _roots else nullcontext()


@contextmanager
def rooted_at(folder: int) -> Iterator[None]:
    """Change the root of this thread alone, so that a child of it inherits that root."""
    syscalls.unshare(syscalls.CLONE_FS)
    before = os.open("/", os.O_PATH)
    try:
        change_root(folder)
        yield
    finally:
        change_root(before)
        os.close(before)


def refuse_process_memory(fd: int, path: bytes) -> None:
    """The kernel lets any thread open its own process's `mem`, under many names."""
    if os.fstatvfs(fd).f_flag & _ST_NOSYMFOLLOW and not os.fstat(fd).st_mode & stat.S_IROTH:
        raise os_error(errno.EACCES, "open", path)


def change_root(fd: int) -> None:
    os.fchdir(fd)
    os.chroot(".")
