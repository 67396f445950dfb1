"""Sandboxes' folders, and the lock that says that one is in use."""

import fcntl
import os
import re
import shutil
import struct
from contextlib import AbstractContextManager
from pathlib import Path

from keelvm_build.host import locks

from ..errors import AlreadyRunning, NoSuchSandbox
from . import check_name, logfiles, records, subfolder
from .records import Config, RunState

CLIENT_SOCKET = "v.sock"
CA = "ca.pem"

_THROWAWAY = re.compile(r"_[0-9a-f]{8}")
_WHOLE_FILE = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.is_throwaway = bool(_THROWAWAY.fullmatch(self.name))
        self.config_file = path / "sandbox.json"
        self.run_file = path / "run.json"
        self.pid_file = path / "supervisor.pid"
        self.console_file = path / "console.log"
        self.egress_log = path / "egress.log"
        self.ca_file = path / CA
        self.log_file = path / "vmm.log"
        self.control_socket = path / "control.sock"
        self.paused = path / "paused"
        self.address = f"firecracker:{path / CLIENT_SOCKET}"
        self.hostname = f"keelvm-{self.name[1:]}" if self.is_throwaway else self.name
        self._owner_lock: int | None = None

    @classmethod
    def named(cls, name: str | None) -> "Folder":
        """With no name, the folder of a new throwaway sandbox."""
        name = f"_{os.urandom(4).hex()}" if name is None else check_name(name)
        return cls(subfolder("sandboxes") / name)

    @classmethod
    def existing(cls, name: str) -> "Folder":
        folder = (
            cls(subfolder("sandboxes") / name) if _THROWAWAY.fullmatch(name) else cls.named(name)
        )
        if not folder.path.exists():
            raise NoSuchSandbox(f"no sandbox is named {name!r}")
        return folder

    def config(self) -> Config | None:
        return records.load(self.config_file, Config)

    def run_state(self) -> RunState | None:
        return records.load(self.run_file, RunState)

    def supervisor_pid(self) -> int | None:
        return records.load(self.pid_file, int)

    def console(self) -> bytes:
        return logfiles.read(self.console_file)

    def is_new(self) -> bool:
        return not self.config_file.exists() and not self.console_file.exists()

    def is_saving(self) -> bool:
        return bool((run := self.run_state()) and run.saving and self.in_use())

    def in_use(self) -> bool:
        return _is_locked(self.path / "lock")

    def why_not_running(self) -> str:
        state = "paused: resume it first" if self.paused.exists() else "not running"
        reason = (run := self.run_state()) and run.stopping
        return f"sandbox {self.name!r} is {state}" + (f" ({reason})" if reason else "")

    def lock(self) -> int:
        """Take the lock. It lasts until every process has closed the descriptor, or died."""
        with _all_folders_locked():
            if self.in_use():
                raise AlreadyRunning(f"sandbox {self.name!r} is already running")
            self.path.mkdir(exist_ok=True)
            for stale in (self.run_file, self.pid_file, *self.path.glob("*.sock")):
                stale.unlink(missing_ok=True)
            if (
                self.is_throwaway and self._owner_lock is None
            ):  # While it is paused, only this keeps it.
                self._owner_lock = _lock(self.path / "owner")
            return _lock(self.path / "lock")

    def remove(self) -> None:
        with _all_folders_locked():
            if self.in_use():
                raise AlreadyRunning(f"sandbox {self.name!r} is running: stop it first")
            trash = self._discard()
            if self._owner_lock is not None:
                os.close(self._owner_lock)
                self._owner_lock = None
        shutil.rmtree(trash, ignore_errors=True)

    def _discard(self) -> Path:
        trash = self.path.with_name(f".trash-{os.urandom(8).hex()}")
        if self.path.exists():
            self.path.rename(trash)
        return trash

    def _abandoned(self) -> bool:
        # In this order: a pause makes its folder before it lets go of the lock.
        if self.in_use() or (self.paused.exists() and _is_locked(self.path / "owner")):
            return False
        return self.is_throwaway or ((self.path / "lock").exists() and self.is_new())


def every() -> list[Folder]:
    paths = sorted(subfolder("sandboxes").iterdir())
    return [Folder(path) for path in paths if not path.name.startswith(".") and path.is_dir()]


def sweep() -> None:
    """Remove what killed processes left: throwaway sandboxes, and half-made or half-gone ones."""
    with _all_folders_locked():
        for folder in every():
            if folder._abandoned():
                folder._discard()
    for trash in subfolder("sandboxes").glob(".trash-*"):
        shutil.rmtree(trash, ignore_errors=True)


def _lock(path: Path) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _WHOLE_FILE)
    return fd


def _is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            # Asking for an OFD lock does not take it, so looking never blocks a start.
            holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


def _all_folders_locked() -> AbstractContextManager[None]:
    return locks.locked(subfolder("sandboxes") / ".lock")
