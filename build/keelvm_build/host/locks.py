"""File locks, and temporary folders that a lock marks as being in use."""

import fcntl
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, create: bool = True, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """`path` is a folder, or a file that is made if need be and if `create` is set."""
    fd = os.open(
        path, os.O_RDONLY if path.is_dir() or not create else os.O_RDWR | os.O_CREAT, 0o666
    )
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork of this process may hold a copy of `fd`.
        os.close(fd)


@contextmanager
def locked_byte(path: Path, offset: int) -> Iterator[None]:
    """One of the many locks that a single empty file can stand for."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", fcntl.F_WRLCK, 0, offset, 1, 0))
        yield
    finally:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_UNLCK, 0, 0, 0, 0))
        os.close(fd)


@contextmanager
def held_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. One that a killed process left is removed by the next."""
    parent.mkdir(parents=True, exist_ok=True)
    drop_unheld(parent, prefix)
    with ExitStack() as stack:
        with locked(parent, create=False):  # From making the folder until holding it.
            path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            stack.callback(_delete, path, prefix)
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield path


def drop_unheld(parent: Path, prefix: str) -> None:
    for path in parent.glob(prefix + "*"):
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
            with locked(parent, create=False):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)


def _delete(path: Path, prefix: str) -> None:
    with suppress(OSError):  # Renamed first, so that a process that still fills it has to stop.
        path = path.rename(path.with_name(prefix + os.urandom(8).hex()))
    shutil.rmtree(path, ignore_errors=True)
