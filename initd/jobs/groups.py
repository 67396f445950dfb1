"""What holds a job's processes together: a cgroup, or else a process group."""

import os
import select
import signal
from contextlib import suppress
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
_MAX_SPARE = 4
_FREEZE_TIMEOUT = 2.0
_MAX_LEFT_OVER = 1 << 20  # Page cache stays charged to a cgroup, and counts in the next job's peak.
_COUNTERS = ("cgroup.events", "cpu.stat", "memory.events", "memory.peak")
_SHOWN = ("cgroup.controllers", "cpu.max", "memory.high", "memory.max", "pids.max")

_spare: list["Cgroup"] = []  # Empty ones: making and removing one is a tenth of a short job.


class Usage(NamedTuple):
    cpu_time: float
    peak_memory: int
    oom_kills: int


def _limits(command: Command) -> dict[str, object]:
    cpu = command.max_cpus and f"{round(command.max_cpus * _CPU_PERIOD_US)} {_CPU_PERIOD_US}"
    limits = {"memory.max": command.max_memory, "pids.max": command.max_pids, "cpu.max": cpu}
    return {name: value for name, value in limits.items() if value}


class ProcessGroup:
    """For a plain service. A process that starts a group of its own escapes it."""

    leader = 0
    fd = None

    def __init__(self, sealed: bool, command: Command) -> None:
        if _limits(command):
            raise Unsupported("limits need cgroups, which this guest does not have")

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

    def __init__(self, mount: str, jobs_memory: int, shown: str | None) -> None:
        """`shown` is a folder for copies of the limits, if jobs cannot see their cgroups."""
        self._shown = os.open(shown, os.O_RDONLY) if shown else None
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

    async def freeze(self) -> None:
        """Freeze all jobs. A process that is stuck in the kernel freezes on its way out."""
        write_setting("cgroup.freeze", 1, dir_fd=self._fd)
        with trio.move_on_after(_FREEZE_TIMEOUT):
            while b"frozen 1" not in read_file("cgroup.events", dir_fd=self._fd):  # noqa: ASYNC110
                await trio.sleep(0.002)

    def thaw(self) -> None:
        write_setting("cgroup.freeze", 0, dir_fd=self._fd)

    def for_guest_init(self) -> int:
        """Open a cgroup for systemd among the jobs', so that PID 1's reserve holds against it."""
        os.mkdir("init", dir_fd=self._fd)
        return os.open("init", os.O_RDONLY, dir_fd=self._fd)

    def new(self, sealed: bool, command: Command) -> "Cgroup":
        """Only under the seal is a cgroup used again, since there no job can have changed it."""
        reusable = sealed and not _limits(command)
        if reusable and _spare:
            return _spare.pop()
        shown = None if reusable else self._shown
        return Cgroup(self._fd, str(next(self._numbers)), _limits(command), reusable, shown)


class Cgroup:
    leader = 0

    def __init__(
        self, parent: int, name: str, limits: dict[str, object], reusable: bool, shown: int | None
    ) -> None:
        self._shown = shown
        self._parent = parent
        self._name = name
        self._reusable = False
        self._earlier_cpu_time = 0.0
        self._files: dict[str, int] = {}
        os.mkdir(name, dir_fd=parent)
        try:
            self.fd = self._files["."] = os.open(name, os.O_RDONLY, dir_fd=parent)
            for file in _COUNTERS:
                self._files[file] = os.open(file, os.O_RDWR, dir_fd=self.fd)
            for file, value in limits.items():
                write_setting(file, value, dir_fd=self.fd)
            if shown is not None:
                os.mkdir(name, dir_fd=shown)
                for file in _SHOWN:
                    os.mknod(f"{name}/{file}", 0o444, dir_fd=shown)
                    value = read_file(file, dir_fd=self.fd).decode()
                    write_setting(f"{name}/{file}", value, dir_fd=shown)
        except OSError:
            self.remove()
            raise
        self._reusable = reusable

    def pids(self) -> list[int]:
        pids: list[int] = []
        for *_, fd in os.fwalk(self._name, dir_fd=self._parent):
            with suppress(OSError):  # A cgroup that the job made may be gone, or threaded.
                pids += map(int, read_file("cgroup.procs", dir_fd=fd).split())
        return pids

    def is_empty(self) -> bool:
        return b"populated 0" in self._read("cgroup.events")

    async def wait_empty(self) -> None:
        # A change is signalled as priority data, which trio cannot wait for by itself.
        with select.epoll() as changed:
            changed.register(self._files["cgroup.events"], select.EPOLLPRI)
            while not self.is_empty():
                await trio.lowlevel.wait_readable(changed)

    def usage(self, leader: Exit | None = None) -> Usage:
        return Usage(
            self._counter("cpu.stat", b"usage_usec") / 1e6 - self._earlier_cpu_time,
            int(self._read("memory.peak")),
            self._counter("memory.events", b"oom_kill"),
        )

    def signal(self, number: int) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def kill(self) -> None:
        self._reusable = False  # Some kernels then kill whatever is spawned into it.
        write_setting("cgroup.kill", 1, dir_fd=self.fd)

    def remove(self) -> None:
        if self._reusable and len(_spare) < _MAX_SPARE:
            with suppress(OSError):  # Before Linux 6.12, the peak cannot be reset.
                os.write(self._files["memory.peak"], b"reset")
                if (left := self.usage()).peak_memory <= _MAX_LEFT_OVER and not left.oom_kills:
                    self._earlier_cpu_time += left.cpu_time
                    _spare.append(self)
                    return
        if self._shown is not None:
            with suppress(FileNotFoundError):
                for file in _SHOWN:
                    os.unlink(f"{self._name}/{file}", dir_fd=self._shown)
                os.rmdir(self._name, dir_fd=self._shown)
        while self._files:
            os.close(self._files.popitem()[1])
        try:
            os.rmdir(self._name, dir_fd=self._parent)
        except OSError:  # The job made cgroups of its own.
            for path, *_ in os.fwalk(self._name, topdown=False, dir_fd=self._parent):
                os.rmdir(path, dir_fd=self._parent)

    def _read(self, name: str) -> bytes:
        return os.pread(self._files[name], 4096, 0)

    def _counter(self, name: str, key: bytes) -> int:
        words = self._read(name).split()
        return int(words[words.index(key) + 1])


Group = Cgroup | ProcessGroup
