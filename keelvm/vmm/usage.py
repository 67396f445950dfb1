"""What a running VMM takes of the host, by the host's own count."""

import os
from pathlib import Path

from . import ram


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory(pid: int) -> int:
    """The guest's RAM that is in use and the VMM's own, without the files that it shares."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    own = int(words[words.index("RssAnon:") + 1]) << 10 if "RssAnon:" in words else 0
    return own + shared_ram(pid)


def shared_ram(pid: int) -> int:
    """Under QEMU, RAM is a file in memory. This is 0 for a copy that maps its saved memory."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        if os.readlink(fd).startswith(f"/memfd:{ram.NAME}"):
            return fd.stat().st_blocks * 512
    return 0
