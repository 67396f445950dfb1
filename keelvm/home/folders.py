"""A sandbox's folder: its identity, its files, and the lock that says that it is in use.

Invariants:
- Whoever holds the folder's lock may change the sandbox: a start, and then the supervisor and the
  VMM that it launches. So the lock is free only when nothing can write the disk.
- A folder is made, locked and removed only under one more lock, common to all folders, which is
  never held for longer than a few system calls.
- A name can be used again, but an identity never is. A `Folder` that has one treats a later sandbox
  of the same name as absent.
"""

import fcntl
import math
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from keelvm_build.host import locks

from .. import linux
from ..errors import AlreadyRunning, NoSuchSandbox, NotRunning, SandboxError, SandboxRemoved
from . import check_name, logfiles, records, subfolder, trash, without_owner
from .records import Config, Lease, RunState, SavedMachine, Waking

CLIENT_SOCKET = "v.sock"
CA = "ca.pem"
SAVED = "snapshot.json"


_THROWAWAY = re.compile(r"_[0-9a-f]{8}")


class Lock:
    """A lock on a file that is shared with each process that inherits `fd`."""

    def __init__(self, path: Path) -> None:
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
        self.is_ours = True

    def release(self) -> None:
        if self.is_ours:
            # Closing would not do: a child that another thread is starting has a copy of `fd`.
            fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_UNLCK))
            self.hand_over()

    def hand_over(self) -> None:
        """Leave it to the processes that have inherited it, until the last of them ends."""
        self.is_ours = False
        os.close(self.fd)


class Folder:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or path.name
        self.id: str | None = None  # None stands for whichever sandbox has the name.
        self.is_throwaway = bool(_THROWAWAY.fullmatch(self.name))
        self.config_file = path / "sandbox.json"
        self.run_file = path / "run.json"
        self.pid_file = path / "supervisor.pid"
        self.problem_file = path / "problem"
        self.console_file = path / "console.log"
        self.egress_log = path / "egress.log"
        self.history_log = path / "history.log"
        self.ca_file = path / CA
        self.log_file = path / "vmm.log"
        self.control_socket = path / "control.sock"
        self.paused = path / "paused"
        self.disk_lock = path / "disk.lock"  # A prune holds it while it merges the layers.
        self.lease_file = path / "lease.json"
        self.address = f"firecracker:{path / CLIENT_SOCKET}"
        self.hostname = f"keelvm-{self.name[1:]}" if self.is_throwaway else without_owner(self.name)
        self._owner_lock: Lock | None = None

    @classmethod
    def named(cls, name: str | None) -> "Folder":
        """With no name, the folder of a new throwaway sandbox."""
        name = f"_{os.urandom(4).hex()}" if name is None else check_name(name)
        return cls(subfolder("sandboxes") / name)

    @classmethod
    def existing(cls, name: str) -> "Folder":
        """The sandbox that has this name now."""
        is_throwaway = _THROWAWAY.fullmatch(name)
        folder = cls(subfolder("sandboxes") / name) if is_throwaway else cls.named(name)
        folder._identify()
        if not folder.exists():
            raise NoSuchSandbox(f"no sandbox is named {name!r}")
        return folder

    def handle_for_others(self) -> "Folder":
        """The same sandbox, without the lock by which this process owns a throwaway."""
        other = Folder(self.path)
        other.id = self.id
        return other

    def exists(self) -> bool:
        stored = self._stored_id()
        return self.id in (None, stored) and (bool(stored) or self.path.exists())

    def require(self) -> None:
        if not self.exists():
            replaced = ", and its name is now another's" if self.path.exists() else ""
            raise SandboxRemoved(f"sandbox {self.name!r} has been removed{replaced}")

    def config(self) -> Config | None:
        return records.load(self.config_file, Config)

    def run_state(self) -> RunState | None:
        return records.load(self.run_file, RunState)

    def supervisor_pid(self) -> int | None:
        return records.load(self.pid_file, int)

    def created(self) -> float:
        for name in ("id", self.config_file.name):  # A folder of format 1 has no identity.
            with suppress(FileNotFoundError):
                return (self.path / name).lstat().st_mtime
        return 0.0

    def last_used(self) -> float:
        """When its history was last added to."""
        with suppress(FileNotFoundError):
            return self.history_log.stat().st_mtime
        return self.created()

    def problem(self) -> str | None:
        """What the host has found wrong since the last start."""
        with suppress(OSError):
            return self.problem_file.read_text(errors="replace").strip() or None
        return None

    def console(self) -> bytes:
        # The problem is kept apart, since it may be that nothing more fits on the disk.
        last_line = f"\nkeelvm: {problem}\n" if (problem := self.problem()) else ""
        return logfiles.read(self.console_file) + last_line.encode()

    def is_new(self) -> bool:
        return not self.config_file.exists() and not self.console_file.exists()

    def is_saving(self) -> bool:
        return bool((run := self.run_state()) and run.saving and self.in_use())

    def is_paused(self) -> bool:
        return self.paused.exists() and not self.in_use() and self.exists()

    def waking(self) -> Waking | None:
        """None unless it has paused itself when idle."""
        saved = records.load(self.paused / SAVED, SavedMachine)
        return saved.wakes if saved and self.exists() else None

    def lease(self) -> Lease | None:
        return records.load(self.lease_file, Lease)

    def set_lease(self, lease: Lease) -> None:
        records.save(self.lease_file, lease, durable=True, time=time.time() + lease.seconds)

    def lease_ends(self) -> float | None:
        with suppress(FileNotFoundError):
            return self.lease_file.stat().st_mtime
        return None

    def has_lapsed(self, ago: float = 0) -> bool:
        return (self.lease_ends() or math.inf) + ago <= time.time()

    def renew_lease(self) -> bool:
        """Returns False if it has none."""
        if lease := self.lease():
            with suppress(FileNotFoundError):
                os.utime(self.lease_file, (0, time.time() + lease.seconds))
        return bool(lease)

    def origin(self) -> int | None:
        """The pid of the supervisor that began this run, which lasts through restores and wakes."""
        return ((run := self.run_state()) and run.origin) or self.supervisor_pid()

    def is_ready(self) -> bool:
        return bool((run := self.run_state()) and run.ready and self.in_use())

    def in_use(self) -> bool:
        return _is_locked(self.path / "lock") and self.exists()

    def not_running(self) -> NotRunning:
        """The error for a call that needs a VM."""
        state = "paused: resume it first" if self.paused.exists() else "not running"
        reason = self.problem() or ((run := self.run_state()) and run.stopping)
        self.require()
        return NotRunning(f"sandbox {self.name!r} is {state}" + (f" ({reason})" if reason else ""))

    def lock(self) -> Lock:
        """Take the lock, or raise `AlreadyRunning`. A folder that is not there is made."""
        with _all_folders_locked():
            if self.id is not None:
                self.require()
            if self.in_use():
                raise AlreadyRunning(f"sandbox {self.name!r} is already running")
            if self.id is None and self._is_abandoned():
                trash.put(self.path)
            is_made = not self.path.exists()
            try:
                return self._lock(is_made=is_made)
            except OSError:
                if is_made:
                    trash.delete(self._discard())
                    self.id = None
                raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.lock()
        try:
            yield
        finally:
            lock.release()

    def remove(self, lock: Lock | None = None) -> None:
        """Delete the sandbox, if it still exists. `lock` is the folder's, if the caller has it."""
        with _all_folders_locked():
            if self.in_use() and not (lock and lock.is_ours):
                raise AlreadyRunning(f"sandbox {self.name!r} is running: stop it first")
            discarded = self._discard()
        trash.delete(discarded)

    def rename(self, name: str) -> "Folder":
        """Make a running throwaway sandbox a named one, which outlives its owner."""
        named = Folder.named(name)
        with _all_folders_locked():
            if named.path.exists():
                raise SandboxError(f"there is a sandbox named {name!r} already")
            self.lease_file.unlink(missing_ok=True)
            self.path.rename(named.path)
            trash.unmark(self.path)
        self._disown()
        named.id = self.id
        return named

    def replace_with(self, new: "Folder", config: Config | None) -> bool:
        """Swap files with a running throwaway sandbox, which takes this one's name and identity.

        Returns False, and does nothing, if the record is no longer `config`, or a start, a stop or
        a change is under way: its paths would lead to the wrong files. A supervisor's are relative.
        """
        with _all_folders_locked():
            self.require()
            if (self.in_use() and not self.is_ready()) or self.config() != config:
                return False
            new.id = None
            for name in ("id", *(n for n in ("owner", "lease.json") if (self.path / n).exists())):
                (new.path / name).unlink(missing_ok=True)
                os.link(self.path / name, new.path / name, follow_symlinks=False)
            linux.exchange(self.path, new.path)
        new._disown()
        return True

    def _lock(self, *, is_made: bool) -> Lock:
        if is_made:
            trash.mark(self.path)
            self.path.mkdir()
            with suppress(FileExistsError):  # Someone who joins has been quicker.
                self._give_identity()
            if self.is_throwaway:  # While it is paused, only this lock keeps it from a sweep.
                self._owner_lock = Lock(self.path / "owner")
        if self.id is None:
            self._identify()
        left = [*self.path.glob("*.sock"), *self.path.glob("*.draft[0-9]*")]  # By the last VM.
        for stale in (self.run_file, self.pid_file, *left):
            stale.unlink(missing_ok=True)
        return Lock(self.path / "lock")

    def _discard(self) -> Path | None:
        discarded = trash.put(self.path) if self.exists() else None
        self._disown()
        return discarded

    def _disown(self) -> None:
        if self._owner_lock:
            self._owner_lock.release()
            self._owner_lock = None

    def _identify(self) -> None:
        with suppress(OSError):  # It has one. Or an older keelvm made it and the disk is full.
            self._give_identity()
        self.id = self._stored_id() or None

    def _give_identity(self) -> None:
        """The identity is a symlink's text: that appears whole, and needs no free block."""
        os.symlink(os.urandom(8).hex(), self.path / "id")

    def _stored_id(self) -> str:
        try:
            return os.readlink(self.path / "id")
        except (FileNotFoundError, NotADirectoryError):
            return ""

    def _is_abandoned(self) -> bool:
        # In this order: a pause makes its folder before it releases the lock.
        if self.in_use() or (self.paused.exists() and _is_locked(self.path / "owner")):
            return False
        has_expired = bool(
            (lease := self.lease()) and lease.kept is not None and self.has_lapsed(lease.kept)
        )
        return self.path.exists() and (self.is_throwaway or has_expired or self._is_half_made())

    def _is_half_made(self) -> bool:
        return self.is_new() and ((self.path / "lock").exists() or trash.is_marked(self.path))


def every() -> list[Folder]:
    paths = sorted(subfolder("sandboxes").iterdir())
    return [Folder(path) for path in paths if not path.name.startswith(".") and path.is_dir()]


def sweep(*, everywhere: bool = False, wait: bool = False) -> None:
    """Remove what killed processes left: throwaway sandboxes, and half-made or half-deleted ones.

    Only marked folders are looked at, so the cost does not grow with the stored sandboxes.
    `everywhere` also finds those whose lease ended long ago. Deleting a large disk is slow, so
    without `wait` that goes on in a thread.
    """
    paths = {*trash.marked(), *(subfolder("sandboxes").iterdir() if everywhere else ())}
    discarded = [path for path in paths if trash.is_trash(path)]
    for folder in (Folder(path) for path in paths if not path.name.startswith(".")):
        with suppress(OSError, SandboxError), _all_folders_locked():  # A later sweep may do better.
            if folder._is_abandoned():
                discarded.append(trash.put(folder.path))
            elif not folder.path.exists() or not (folder.is_throwaway or folder.is_new()):
                trash.unmark(folder.path)
    trash.delete_all(discarded, wait=wait)


def _whole_file(kind: int) -> bytes:
    return struct.pack("hhqqi", kind, os.SEEK_SET, 0, 0, 0)


def _is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            # Asking for an OFD lock does not take it, so looking never blocks a start.
            holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_WRLCK))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK)


def _all_folders_locked() -> AbstractContextManager[None]:
    return locks.locked(subfolder("sandboxes") / ".lock")
