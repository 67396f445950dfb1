"""Having QEMU map its RAM privately from a saved file, so that copies share the unchanged pages.

QEMU's own option for that does not do. It would open the file for writing, punch holes in it for
the pages that a guest frees, and put all of the RAM into each saved state. So QEMU maps an empty
file in memory as ever. Before the guest runs, system calls are made in its name, by ptrace, that
map the saved file over that. Freed pages are then dropped, and the holes go into the empty file.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_GETREGS, _SETREGS, _DETACH, _SYSCALL, _SEIZE, _INTERRUPT = 12, 13, 17, 24, 0x4206, 0x4207
_MARK_SYSCALLS = 1  # PTRACE_O_TRACESYSGOOD
_AT_SYSCALL = signal.SIGTRAP | 0x80
_ANY_CHILD = 0x40000000
_GET_SEALS = 1034
_MMAP, _MADVISE = 9, 28
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
# Their places in x86's `user_regs_struct`.
_ARGUMENTS, _RESULT, _NUMBER, _NEXT = (14, 13, 12, 7, 9, 8), 10, 15, 16
_SYSCALL_LENGTH = 2

Spans = Iterable[tuple[int, int]]

_libc = ctypes.CDLL(None, use_errno=True)
_Registers = ctypes.c_int64 * 27


def obstacle(saved: int) -> str | None:
    """Why that open file cannot be mapped here, as far as that is known without trying."""
    if platform.machine() != "x86_64":
        return "keelvm can share it only on x86_64 hosts"
    with suppress(OSError):
        fcntl.fcntl(saved, _GET_SEALS)
        return "KEELVM_HOME is in memory, where the holes of a mapped file fill up"
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return "vm.overcommit_memory is 2, under which each would count as all of its RAM"
    return None


def problem(folder: Path) -> str | None:
    """Why guests that are saved in that folder's filesystem cannot share their memory."""
    waiting = [sys.executable, "-IS", "-c", "input()"]
    fd = os.open(folder, os.O_TMPFILE | os.O_RDWR)
    try:
        with subprocess.Popen(waiting, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            os.close(open_memory(child.pid))
            with _stopped(child.pid):
                return obstacle(fd)
    except OSError as error:
        return f"this host lets no process trace its child ({error.strerror})"
    finally:
        os.close(fd)


def open_memory(pid: int) -> int:
    return os.open(f"/proc/{pid}/mem", os.O_RDWR)


def map_privately(pid: int, address: int, size: int, fd: int, holes: Spans) -> None:
    """In that child, whose descriptor `fd` is. After a `PermissionError` nothing has changed.

    The file's `holes` become plain memory. A write there would else fill the host's page cache with
    zeros, and copy those.
    """
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    with _stopped(pid):
        results = [_call(pid, _MMAP, address, size, access, flags, fd, 0)]
        for start, end in holes:
            place = address + start, end - start
            results.append(_call(pid, _MMAP, *place, access, flags | mmap.MAP_ANONYMOUS, -1, 0))
        _call(pid, _MADVISE, address, size, mmap.MADV_NOHUGEPAGE)  # One write would take 2 MB.
    if (worst := min(results)) < 0:
        raise ChildProcessError(-worst, f"QEMU cannot map its memory: {os.strerror(-worst)}")


def _call(pid: int, number: int, *arguments: int) -> int:
    """Make a system call in place of its next one."""
    _run_to_syscall(pid)
    _ptrace(_GETREGS, pid, ctypes.addressof(before := _Registers()))
    ours = _Registers(*before)
    for place, value in zip((_NUMBER, *_ARGUMENTS), (number, *arguments), strict=False):
        ours[place] = value
    _ptrace(_SETREGS, pid, ctypes.addressof(ours))
    _run_to_syscall(pid)
    _ptrace(_GETREGS, pid, ctypes.addressof(ours))
    # Back to the instruction of its own call, which it then makes after all.
    before[_NEXT], before[_RESULT] = before[_NEXT] - _SYSCALL_LENGTH, before[_NUMBER]
    _ptrace(_SETREGS, pid, ctypes.addressof(before))
    return int(ours[_RESULT])


@contextmanager
def _stopped(pid: int) -> Iterator[None]:
    _ptrace(_SEIZE, pid, _MARK_SYSCALLS)
    try:
        _ptrace(_INTERRUPT, pid)
        while number := _wait(pid):
            _ptrace(_SYSCALL, pid, number)
        yield
    finally:
        with suppress(ProcessLookupError):
            _ptrace(_DETACH, pid)


def _run_to_syscall(pid: int) -> None:
    """Until it enters a system call or, if it is in one, leaves it."""
    number = 0
    while number != _AT_SYSCALL:
        _ptrace(_SYSCALL, pid, number)
        number = _wait(pid)


def _wait(pid: int) -> int:
    """Returns the signal that has stopped it, or 0 if our own interrupt has."""
    if not os.WIFSTOPPED(status := os.waitpid(pid, _ANY_CHILD)[1]):
        raise ChildProcessError("it has ended")
    return 0 if status >> 16 else os.WSTOPSIG(status)


def _ptrace(request: int, pid: int, data: int = 0) -> None:
    if _libc.ptrace(*map(ctypes.c_long, (request, pid, 0, data))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
