"""When the image's own init runs, jobs start in its PID namespace, and go by their ids there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import syscalls
from .fds import read_file

_open: dict[str, int] = {}


def enter(theirs: int, ours: int, proc: int) -> None:
    """The two namespaces, and a /proc of ours: the one at that path shows theirs."""
    _open.update(theirs=theirs, ours=ours, proc=proc)


@contextmanager
def for_children() -> Iterator[None]:
    """Put this thread's children into the jobs' namespace. Meanwhile it can start no thread."""
    if not _open:
        yield
        return
    syscalls.set_pid_namespace(_open["theirs"])
    try:
        yield
    finally:
        syscalls.set_pid_namespace(_open["ours"])


def read_proc_file(pid: int, name: str) -> bytes:
    if _open:
        return read_file(f"{pid}/{name}", dir_fd=_open["proc"])
    return read_file(f"/proc/{pid}/{name}")


def to_job_pid(pid: int) -> int:
    """The pid as jobs see it. For a process that has gone, it is returned unchanged."""
    with suppress(OSError):
        if _open and (ids := re.search(rb"\nNSpid:\s\d+\t(\d+)", read_proc_file(pid, "status"))):
            return int(ids[1])
    return pid
