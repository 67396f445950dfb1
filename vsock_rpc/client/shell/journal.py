"""The shell's record of which commands have begun and ended, whoever sent them."""

import re
from dataclasses import dataclass
from itertools import pairwise

from ...wire.jobs import Output
from ..jobs.output import Chunks
from .jobs import ShellJob

# Clock ticks since the boot, and a pid. Processes sort by it in the order that they started.
Moment = tuple[int, int]

_BEGIN = re.compile(rb"begin ([\w.]{1,64}) (\d{1,9}) (\d{1,12})\.(\d\d) (\d{1,9});")
_END = re.compile(rb"end ([\w.]{1,64});")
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
    data = bytearray(await shell.run(["cat", f"/proc/{shell.job.pid}/fd/9"], shell.user))
    # What did not fit in that file.
    call = Output(shell.job.id, follow=False)
    async with Chunks(shell.link, call, max_output=0, boot=shell.boot) as chunks:
        async for chunk in chunks:
            data += chunk.data
            if len(data) > _MAX_READ:
                break
    ended = set(_END.findall(bytes(data)))
    entries = [
        Entry(name.decode(), int(pid), (int(seconds + ticks), int(newest)), ended=name in ended)
        for name, pid, seconds, ticks, newest in _BEGIN.findall(bytes(data))
    ]
    entries.sort(key=lambda entry: entry.began)
    for entry, following in pairwise(entries):
        entry.next_began, entry.ended = following.began, True
    return {entry.name: entry for entry in entries}
