"""What holds a job's processes together: a cgroup, or else a process group."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

import trio

from vsock_rpc.wire.errors import Unsupported
from vsock_rpc.wire.jobs import Command

from ..linux.fds import read_file, write_setting
from .children import Exit

_CONTROLLERS = "+cpu +memory +pids"
_CPU_PERIOD_US = 100_000
_MEMORY_RESERVE = 96 << 20
_PID_RESERVE = 256


class Usage(NamedTuple):
    cpu_time: float
    peak_memory: int
    oom_kills: int


class ProcessGroup:
    """For a plain service. A process that starts a group of its own escapes it."""

    leader = 0

    @contextmanager
    def create(self, command: Command) -> Iterator[None]:
        if command.max_memory or command.max_pids or command.max_cpus:
            raise Unsupported("limits need cgroups, which this guest does not have")
        yield

    def pids(self) -> list[int]:
        members = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.leader:
                    members.append(pid)
        return members

    def is_empty(self) -> bool:
        try:
            os.killpg(self.leader, 0)
        except (ProcessLookupError, PermissionError):
            return True
        return False

    async def wait_empty(self) -> None:
        delay = 0.002  # The kernel has no event for this.
        while not self.is_empty():
            await trio.sleep(delay)
            delay = min(delay * 2, 0.25)

    def usage(self, leader: Exit) -> Usage:
        # No peak memory: after a vfork, the kernel's figure starts from our own size.
        return Usage(leader.usage.ru_utime + leader.usage.ru_stime, 0, 0)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    def remove(self) -> None:
        pass


def memory_for_jobs(available: int) -> int:
    return available - min(_MEMORY_RESERVE, available // 3)


class Cgroups:
    """The parent of all jobs' cgroups. Its limits are what keeps a reserve for PID 1."""

    def __init__(self, mount: str, jobs_memory: int) -> None:
        write_setting(f"{mount}/cgroup.subtree_control", _CONTROLLERS)
        # For the CPU, all jobs together then weigh as much as one thread of PID 1. Any less, and
        # the kernel's workers would preempt them at each line written to a terminal.
        os.mkdir(f"{mount}/jobs")
        self._fd = os.open(f"{mount}/jobs", os.O_RDONLY)
        self._numbers = count(1)
        tasks = min(int(read_file(f"/proc/sys/kernel/{n}")) for n in ("pid_max", "threads-max"))
        for name, value in {
            "cgroup.subtree_control": _CONTROLLERS,
            "memory.max": jobs_memory,
            "pids.max": tasks - min(_PID_RESERVE, tasks // 3),
        }.items():
            write_setting(name, value, dir_fd=self._fd)

    def for_guest_init(self) -> int:
        """It counts among the jobs, so that PID 1's reserve holds against its services too."""
        os.mkdir("init", dir_fd=self._fd)
        return os.open("init", os.O_RDONLY, dir_fd=self._fd)

    def new(self) -> "Cgroup":
        return Cgroup(self._fd, str(next(self._numbers)))


class Cgroup:
    leader = 0

    def __init__(self, parent: int, name: str) -> None:
        self._parent = parent
        self._name = name

    @contextmanager
    def create(self, command: Command) -> Iterator[int]:
        """Apply the command's limits, and yield the descriptor to spawn into."""
        os.mkdir(self._name, dir_fd=self._parent)
        if command.max_memory:
            self._write("memory.max", command.max_memory)
        if command.max_pids:
            self._write("pids.max", command.max_pids)
        if command.max_cpus:
            self._write("cpu.max", f"{round(command.max_cpus * _CPU_PERIOD_US)} {_CPU_PERIOD_US}")
        fd = os.open(self._name, os.O_RDONLY, dir_fd=self._parent)
        try:
            yield fd
        finally:
            os.close(fd)

    def pids(self) -> list[int]:
        pids: list[int] = []
        for *_, fd in os.fwalk(self._name, dir_fd=self._parent):
            with suppress(OSError):  # A cgroup that the job made may be gone, or threaded.
                pids += map(int, read_file("cgroup.procs", dir_fd=fd).split())
        return pids

    def is_empty(self) -> bool:
        return b"populated 0" in self._read("cgroup.events")

    async def wait_empty(self) -> None:
        fd = os.open(f"{self._name}/cgroup.events", os.O_RDONLY, dir_fd=self._parent)
        # A change is signalled as priority data, which trio cannot wait for by itself.
        with select.epoll() as changed:
            try:
                changed.register(fd, select.EPOLLPRI)
                while b"populated 0" not in os.pread(fd, 256, 0):
                    await trio.lowlevel.wait_readable(changed)
            finally:
                trio.lowlevel.notify_closing(changed)
                os.close(fd)

    def usage(self, leader: Exit) -> Usage:
        return Usage(
            self._counter("cpu.stat", b"usage_usec") / 1e6,
            int(self._read("memory.peak")),
            self._counter("memory.events", b"oom_kill"),
        )

    def signal(self, number: int) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def kill(self) -> None:
        self._write("cgroup.kill", 1)

    def remove(self) -> None:
        try:
            os.rmdir(self._name, dir_fd=self._parent)
        except FileNotFoundError:
            pass  # The start failed before it was made.
        except OSError:  # The job made cgroups of its own.
            for path, *_ in os.fwalk(self._name, topdown=False, dir_fd=self._parent):
                os.rmdir(path, dir_fd=self._parent)

    def _read(self, name: str) -> bytes:
        return read_file(f"{self._name}/{name}", dir_fd=self._parent)

    def _write(self, name: str, value: object) -> None:
        write_setting(f"{self._name}/{name}", value, dir_fd=self._parent)

    def _counter(self, name: str, key: bytes) -> int:
        words = self._read(name).split()
        return int(words[words.index(key) + 1])


Group = Cgroup | ProcessGroup
