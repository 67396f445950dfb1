"""The guard: whether this kernel was booted to be a keelvm guest."""

import os
import re

from ..linux import syscalls


def arguments(pid: int) -> dict[str, str] | None:
    """Our kernel arguments if `pid` is a keelvm guest's PID 1, and otherwise None."""
    if pid != 1:
        return None
    found = split(_command_line())
    return found if found.pop("init", None) is not None else None


def split(command_line: str) -> dict[str, str]:
    arguments = {}
    for word in re.findall(r'(?:[^\s"]|"[^"]*")+', command_line):
        if word == "--":
            break
        key, _, value = word.replace('"', "").partition("=")
        if key.startswith("keelvm."):
            arguments[key.removeprefix("keelvm.")] = value
    return arguments


def _command_line() -> str:
    try:
        fd = os.open("/proc/cmdline", os.O_RDONLY)
    except FileNotFoundError:
        proc = syscalls.open_detached("proc")  # Nothing may be mounted before the guard has passed.
        fd = os.open("cmdline", os.O_RDONLY, dir_fd=proc)
        os.close(proc)
    with open(fd, "rb") as file:
        return os.fsdecode(file.read())
