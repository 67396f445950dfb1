"""Ending one command and its processes, while the shell and earlier commands' processes go on.

They all share the job's cgroup, so a process is taken to be the command's if it, or else its oldest
ancestor below the shell, started while the command ran.
"""

import re
import signal
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio

from ...wire.errors import NoSuchJob, Unsupported
from ...wire.jobs import GetJob
from . import journal
from .jobs import ShellJob
from .journal import Entry

_GRACE = 2.0  # From TERM to KILL, as for a job.
_PAUSE = 0.05
# Counted in rounds and not in seconds, so that a slow guest does not lose its shell.
_ROUNDS_FOR_SHELL = 40
_MAX_ROUNDS = 150
_STAT = re.compile(rb"(?ms)^(\d{1,9}) \(.{0,64}?\) (\w) (\d{1,9}) (?:-?\d+ ){17}(\d{1,15}) ")


class Process(NamedTuple):
    parent: int
    started: int  # In clock ticks.


async def interrupt(shell: ShellJob, name: str) -> None:
    """End a command that has begun, and whose client has given it up.

    If bash does not come back from it, bash is killed. The last resort is to kill the whole job.
    """
    await shell.job.signal(signal.SIGURG)
    warned: set[int] = set()
    kill_at = anyio.current_time() + _GRACE
    stuck = 0
    for _ in range(_MAX_ROUNDS):
        info = await shell.job.info()
        if info.outcome:
            break
        processes = await _describe(shell, info.pids)
        # Read second, so that it has each command of which a process was just seen.
        entry = (await journal.read(shell)).get(name)
        if entry is None:
            return
        pids = of_command(entry, processes, shell.job.pid)
        if pids and anyio.current_time() >= kill_at and warned:
            await _signal(shell, "KILL", pids)
        elif pids:
            await _signal(shell, "TERM", pids - warned)
            warned |= pids
        elif entry.ended:
            return
        elif (stuck := stuck + 1) == _ROUNDS_FOR_SHELL:
            await _signal(shell, "KILL", [entry.shell_pid])
        elif stuck == 2 * _ROUNDS_FOR_SHELL:
            break
        else:
            await shell.job.signal(signal.SIGURG)
        await anyio.sleep(_PAUSE)
    await shell.kill()


async def interrupt_if_lost(shell: ShellJob, entry: Entry) -> None:
    """End another client's command if that client has gone, as its own jobs have been ended."""
    with suppress(NoSuchJob):
        relay = await shell.link.call(GetJob(entry.name.partition(".")[0]), shell.boot)
        if relay.outcome is None:
            return
    # A relay also ends just after its command has.
    if not (await journal.read(shell)).get(entry.name, entry).ended:
        await interrupt(shell, entry.name)


def of_command(entry: Entry, processes: dict[int, Process], leader: int) -> set[int]:
    """Those of a job's processes that belong to one command."""
    below = {pid: p for pid, p in processes.items() if leader not in (pid, p.parent)}

    def belongs(pid: int) -> bool:
        for _ in below:  # Bounded, since the guest may claim a cycle.
            if below[pid].parent not in below:
                break
            pid = below[pid].parent
        started = below[pid].started, pid
        return entry.began < started <= (entry.next_began or started)

    return set(filter(belongs, below))


async def _describe(shell: ShellJob, pids: Iterable[int]) -> dict[int, Process]:
    text = await _run(shell, ["cat", "/dev/null", *(f"/proc/{pid}/stat" for pid in pids)])
    return {
        int(pid): Process(int(parent), int(started))
        for pid, state, parent, started in _STAT.findall(text)
        if state != b"Z"
    }


async def _signal(shell: ShellJob, name: str, pids: Iterable[int]) -> None:
    if words := list(map(str, pids)):
        await _run(shell, ["bash", "-c", f'kill -{name} "$@"', "kill", *words])


async def _run(shell: ShellJob, argv: Sequence[str]) -> bytes:
    """Run a helper, as root if the guest allows that, since a command may have used sudo."""
    try:
        return await shell.run(argv, "0")
    except (PermissionError, Unsupported):
        return await shell.run(argv, shell.user)
