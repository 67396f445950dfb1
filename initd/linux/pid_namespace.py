"""When the image's own init runs, jobs start in its PID namespace, and go by their ids there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import syscalls
from .fds import read_file


class _Descriptors(NamedTuple):
    theirs: int
    ours: int
    proc: int  # Ours. /proc itself shows their namespace.


_open: list[_Descriptors] = []


def enter(theirs: int, ours: int, proc: int) -> None:
    _open.append(_Descriptors(theirs, ours, proc))


@contextmanager
def for_children() -> Iterator[None]:
    """For this thread alone, and only meanwhile: it can start no thread until then."""
    if not _open:
        yield
        return
    syscalls.set_pid_namespace(_open[0].theirs)
    try:
        yield
    finally:
        syscalls.set_pid_namespace(_open[0].ours)


def read_proc_file(pid: int, name: str) -> bytes:
    if _open:
        return read_file(f"{pid}/{name}", dir_fd=_open[0].proc)
    return read_file(f"/proc/{pid}/{name}")


def to_job_pid(pid: int) -> int:
    """The pid as jobs see it. For a process that has gone, it is returned unchanged."""
    if _open:
        with suppress(OSError, IndexError):
            return int(
                read_proc_file(pid, "status").partition(b"\nNSpid:")[2].split(b"\n")[0].split()[1]
            )
    return pid
