"""Keeping the console, and finding in it why a boot has failed."""

import os
import subprocess
from collections.abc import Callable, Mapping

import anyio

from vsock_rpc.internal import printable

from ...home import logfiles
from ...home.folders import Folder

LISTENING = b"keelvm: listening"
IO_ERROR = b"I/O error"  # From the kernel.

_LIMIT = 512 << 10  # For each of its two files.
_FATAL = "keelvm: fatal: "
_LONGEST_WATCHED = 32


async def record(
    vmm: subprocess.Popen[bytes], folder: Folder, watched: Mapping[bytes, Callable[[], None]]
) -> None:
    """Return when the VMM has ended. Each function in `watched` is called when its text comes."""
    recent = b""
    assert vmm.stdout
    while True:
        await anyio.wait_readable(vmm.stdout)
        if not (data := os.read(vmm.stdout.fileno(), 64 << 10)):
            return
        logfiles.append(folder.console_file, data, _LIMIT)
        recent = recent[-_LONGEST_WATCHED:] + data
        for text, notify in watched.items():
            if text in recent:
                notify()


def add(folder: Folder, message: str) -> None:
    logfiles.append(folder.console_file, f"keelvm: {message}\n".encode(errors="replace"), _LIMIT)


def is_repairing(folder: Folder) -> bool:
    said = folder.console()
    return said.rfind(b"is marked as damaged") > said.rfind(b"has been checked")


def explain(folder: Folder, failure: str | None, code: int) -> str:
    lines = _lines(folder.console())
    reasons = [problem] if (problem := folder.problem()) else []
    reasons += [line.partition(_FATAL)[2] for line in lines if _FATAL in line]
    reasons += [line for line in lines if "Kernel panic" in line]
    # A VMM that ended by itself has said why, which is more than that it no longer answered.
    ours, its = [failure] if failure else [], _lines(folder.log_file.read_bytes())[-1:]
    reasons += [*ours, *its] if code < 0 or "refused" in (failure or "") else [*its, *ours]
    reasons.append(f"the VMM ended with code {code}")
    tail = ["The console's last lines:", *lines[-15:]] if lines else []
    return "\n  ".join([reasons[0], *tail])


def _lines(data: bytes) -> list[str]:
    return [printable(line) for line in data.decode(errors="replace").splitlines()]
