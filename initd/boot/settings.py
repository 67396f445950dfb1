"""The guard, and the `keelvm.*` kernel arguments."""

import os
import re
from typing import NamedTuple

from .. import linux
from ..fds import read_file

RUNTIME = "/keelvm"


class BootError(Exception):
    """The boot cannot go on. The message is all that the host will learn."""


class Settings(NamedTuple):
    root: str = "LABEL=keelvm"
    disks: int | None = None
    hostname: str = "keelvm"
    owner_grace: int = 60
    hold: bool = False
    privileged: bool = False


def guest_arguments() -> dict[str, str] | None:
    """The guard: our kernel arguments if this is a keelvm guest's PID 1, and otherwise None."""
    if os.getpid() != 1:
        return None
    arguments = split(_command_line())
    return arguments if arguments.pop("init", None) is not None else None


def split(command_line: str) -> dict[str, str]:
    arguments = {}
    for word in re.findall(r'(?:[^\s"]|"[^"]*")+', command_line):
        if word == "--":
            break
        key, _, value = word.replace('"', "").partition("=")
        if key.startswith("keelvm."):
            arguments[key.removeprefix("keelvm.")] = value
    return arguments


def parse(arguments: dict[str, str]) -> Settings:
    settings = Settings()
    for key, value in arguments.items():
        if key in ("root", "hostname"):
            settings = settings._replace(**{key: value})  # type: ignore[arg-type]
        elif key not in Settings._fields:
            raise BootError(f"unknown kernel argument keelvm.{key}")
        elif key in ("hold", "privileged"):
            if value not in ("", "0", "1"):
                raise BootError(f"keelvm.{key} takes no value, or 0 or 1, not {value!r}")
            settings = settings._replace(**{key: value != "0"})  # type: ignore[arg-type]
        elif value.isascii() and value.isdigit():
            settings = settings._replace(**{key: int(value)})  # type: ignore[arg-type]
        else:
            raise BootError(f"keelvm.{key} must be a whole number, not {value!r}")
    return settings


def _command_line() -> str:
    try:
        return os.fsdecode(read_file("/proc/cmdline"))
    except FileNotFoundError:
        proc = linux.open_detached("proc")  # Nothing may be mounted before the guard has passed.
        try:
            return os.fsdecode(read_file("cmdline", dir_fd=proc))
        finally:
            os.close(proc)
