"""Sandboxes' folders, and the lock that says that one is in use."""

import fcntl
import os
import re
import shutil
import struct
from contextlib import AbstractContextManager
from pathlib import Path

from keelvm_build import cache

from ..errors import AlreadyRunning, NoSuchSandbox, SandboxError
from ..vmm.machine import SOCKET
from . import area, records
from .records import Config, Run

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_UNNAMED = re.compile(r"_[0-9a-f]{8}")
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.unnamed = bool(_UNNAMED.fullmatch(self.name))
        self.config_file = path / "sandbox.json"
        self.run_file = path / "run.json"
        self.pid_file = path / "supervisor.pid"
        self.console_file = path / "console.log"
        self.older_console_file = path / "console.log.1"
        self.log_file = path / "vmm.log"
        self.address = f"firecracker:{path / SOCKET}"

    @classmethod
    def named(cls, name: str | None) -> "Folder":
        """With no name, the folder of a new throwaway sandbox."""
        if name is not None and not _NAME.fullmatch(name):
            raise SandboxError(
                f"a name is 1 to 63 of A-Z a-z 0-9 _ . -, starting with a letter or digit: {name!r}"
            )
        return cls(area("sandboxes") / (name or f"_{os.urandom(4).hex()}"))

    @classmethod
    def existing(cls, name: str) -> "Folder":
        folder = cls(area("sandboxes") / name) if _UNNAMED.fullmatch(name) else cls.named(name)
        if not folder.path.exists():
            raise NoSuchSandbox(f"no sandbox is named {name!r}")
        return folder

    def config(self) -> Config | None:
        return records.load(self.config_file, Config)

    def run(self) -> Run | None:
        return records.load(self.run_file, Run)

    def supervisor(self) -> int | None:
        return records.load(self.pid_file, int)

    def console(self) -> bytes:
        files = (self.older_console_file, self.console_file)
        return b"".join(file.read_bytes() for file in files if file.exists())

    def in_use(self) -> bool:
        try:
            with open(self.path / "lock", "rb") as file:
                # Asking for an OFD lock does not take it, so looking never blocks a start.
                holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)

    def claim(self) -> int:
        """Take the lock. It lasts until every process has closed the descriptor, or died."""
        with _changing():
            if self.in_use():
                raise AlreadyRunning(f"sandbox {self.name!r} is already running")
            self.path.mkdir(exist_ok=True)
            for stale in (self.run_file, self.pid_file, self.path / SOCKET):
                stale.unlink(missing_ok=True)
            lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            return lock

    def remove(self) -> None:
        with _changing():
            if self.in_use():
                raise AlreadyRunning(f"sandbox {self.name!r} is running: stop it first")
            trash = self._discard()
        shutil.rmtree(trash, ignore_errors=True)

    def _discard(self) -> Path:
        trash = self.path.with_name(f".trash-{os.urandom(8).hex()}")
        if self.path.exists():
            self.path.rename(trash)
        return trash

    def _abandoned(self) -> bool:
        never_made = not self.config_file.exists() and not self.console_file.exists()
        ours = self.unnamed or ((self.path / "lock").exists() and never_made)
        return ours and not self.in_use()


def every() -> list[Folder]:
    paths = sorted(area("sandboxes").iterdir())
    return [Folder(path) for path in paths if not path.name.startswith(".") and path.is_dir()]


def sweep() -> None:
    """Remove what killed processes left: throwaway sandboxes, and half-made or half-gone ones."""
    with _changing():
        for folder in every():
            if folder._abandoned():
                folder._discard()
    for trash in area("sandboxes").glob(".trash-*"):
        shutil.rmtree(trash, ignore_errors=True)


def _changing() -> AbstractContextManager[None]:
    return cache.locked(area("sandboxes") / ".lock")
