"""Which QEMU to run."""

import os
import re
import shutil

from . import bundles, programs
from .architectures import HOST, Arch
from .host import tools
from .host.tools import BuildError, Program

SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny"
VSOCK_DRIVER = "vhost-user-vsock-pci"
OWN_SERIES = (10, 0)  # Debian 13's, which its updates stay within.

_OLDEST = (7, 2)


def find(arch: Arch = HOST, saved_by: str | None = None) -> Program:
    """$KEELVM_QEMU, or the host's if it is good enough, or our own, which this may download.

    Memory that was `saved_by` our own series stays with our own, whatever the host has by now.
    """
    if path := chosen(arch):
        return Program(path)
    if (path := programs.on_host(arch.qemu)) and not problem(path, arch):
        is_ours = saved_by and series(saved_by) == OWN_SERIES != series(version(Program(path)))
        if not is_ours:
            return Program(path)
    return bundles.program(package(arch), arch.qemu)


def chosen(arch: Arch = HOST) -> str | None:
    """$KEELVM_QEMU is for the host's architecture. Another's is looked for beside it."""
    if (path := named_by("KEELVM_QEMU")) and arch.is_foreign:
        return shutil.which(arch.qemu, path=os.path.dirname(path))
    return path


def package(arch: Arch) -> str:
    return "qemu-system-x86" if arch.name == "amd64" else "qemu-system-arm"


def problem(path: str, arch: Arch = HOST) -> str:
    """Why that QEMU will not do. Empty if it will."""

    def offers(option: str, name: str, query: str = "help") -> bool:
        # A QEMU without seccomp fails here, and says so.
        command = [path, "-sandbox", SECCOMP, "-nodefaults", "-display", "none"]
        command += [] if option == "-machine" else ["-machine", arch.board.type]
        return name in re.findall(r"[\w.-]+", tools.run([*command, option, query]).decode())

    def probe() -> str:
        if not offers("-machine", arch.board.type):
            return f"has no machine type {arch.board.type}"
        # To list every device, QEMU would load all its modules, and one stale module aborts it.
        if not offers("-device", VSOCK_DRIVER, f"{VSOCK_DRIVER},help"):
            raise BuildError(f"{path} has no device {VSOCK_DRIVER}")  # A module may bring it.
        return "" if offers("-netdev", "user") else "has no user networking"

    try:
        if series(found := version(Program(path))) < _OLDEST:
            return f"{found} at {path} is too old: it takes 7.2 or later"
        return (lack := programs.remembered(path, "lacks", probe)) and f"{path} {lack}"
    except (BuildError, OSError) as error:
        return str(error)


def version(program: Program) -> str:
    """Of any VMM."""

    def probe() -> str:
        banner = tools.run([program, "--version"]).decode(errors="replace")
        if not (found := re.search(r"\d+\.\d+\.\d+", banner)):
            raise BuildError(f"{program.path} --version gives no version: {banner[:80]!r}")
        return found[0]

    with open(program.path, "rb") as file:  # A script may lead to another program by now.
        is_script = file.read(2) == b"#!"
    return probe() if is_script else programs.remembered(program.path, "version", probe)


def series(version: str) -> tuple[int, int]:
    """The major and the minor number."""
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def named_by(variable: str) -> str | None:
    """The absolute path of the program that an environment variable names, if it is set."""
    if not (name := os.environ.get(variable)):
        return None
    if not (found := shutil.which(name)):
        raise BuildError(f"{variable} is {name!r}, which is not a program")
    return os.path.abspath(found)
