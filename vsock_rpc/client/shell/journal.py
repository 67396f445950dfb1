"""The shell's record of which commands have begun and ended, whoever sent them."""

import re
from dataclasses import dataclass

from ...wire.jobs import Output
from ..jobs.output import Chunks
from .jobs import ShellJob

# Clock ticks since the boot, and a pid. Processes sort by it in the order that they started.
Moment = tuple[int, int]

_LINE = re.compile(rb"(?m)^(?:begin ([\w.]+) (\d{1,9}) (\d{1,12}\.\d\d) (\d{1,9})|end ([\w.]+))\n")
_MAX_READ = 4 << 20  # More than the guest keeps.


@dataclass
class Entry:
    name: str  # Its relay's job, a dot, and a number.
    shell_pid: int
    began: Moment
    next_began: Moment | None = None
    ended: bool = False


async def read(shell: ShellJob) -> dict[str, Entry]:
    """The recent commands by name, oldest first."""
    data = bytearray()
    call = Output(shell.job.id, follow=False)
    async with Chunks(shell.link, call, max_output=0, boot=shell.boot) as chunks:
        async for chunk in chunks:
            data += chunk.data
            if len(data) > _MAX_READ:
                break
    entries: dict[str, Entry] = {}
    last = None
    for name, pid, uptime, newest, ended in _LINE.findall(bytes(data)):
        if name:
            entry = Entry(name.decode(), int(pid), (int(uptime.replace(b".", b"")), int(newest)))
            if last:
                last.next_began, last.ended = entry.began, True
            last = entries[entry.name] = entry
        elif last and last.name == ended.decode():
            last.ended = True
    return entries
