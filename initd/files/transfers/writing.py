"""Writing one file: replaced whole where that is possible, and otherwise in place."""

import errno
import os
import stat
from contextlib import nullcontext, suppress

from vsock_rpc.disk.staging import (
    StagedFile,
    in_own_process,
    make_parents,
    naming,
    sync_folder,
    write_all,
)
from vsock_rpc.wire.errors import os_error
from vsock_rpc.wire.files import Write

from ...linux import accounts, syscalls
from ...linux.accounts import Account
from .reading import is_stored, refuse_fifo

_MAX_LINKS = 40


class FileSink:
    def __init__(self, call: Write, account: Account) -> None:
        self._call = call
        self._path = account.resolve(call.path)
        self._owner = None if call.chown is None else accounts.parse_owner(call.chown)
        self._staged: StagedFile | None = None
        self._old: os.stat_result | None = None
        self._stored = True
        self._new_folders: list[bytes] = []
        self._fds: list[int] = []
        try:
            with naming(self._path):
                self._fd = self._open()
        except BaseException:
            self.close()
            raise

    def write(self, data: bytes) -> None:
        with naming(self._path):
            write_all(self._fd, data)

    def commit(self) -> None:
        with naming(self._path):
            if self._staged and self._old:
                self._inherit(self._old)
            if self._owner:
                os.fchown(self._fd, *self._owner)
            if self._call.mode is not None:
                os.fchmod(self._fd, self._call.mode)
            durable = self._call.sync and self._stored
            if durable:
                os.fsync(self._fd)
            if self._staged:
                with syscalls.own_ids() if self._old else nullcontext():
                    self._staged.publish(self._name, is_there=bool(self._old))
            if durable:
                with syscalls.own_ids():
                    self._sync_names()

    def close(self) -> None:
        """What was not committed leaves no trace."""
        staged, self._staged = self._staged, None
        try:
            if staged:
                with syscalls.own_ids():
                    staged.close()
        finally:
            while self._fds:
                os.close(self._fds.pop())

    def _open(self) -> int:
        if self._path.endswith(b"/"):
            raise os_error(errno.EISDIR, "open")
        if self._call.parents:
            self._new_folders = make_parents(self._path)
        folder, self._name = os.path.split(_follow(self._path))
        self._folder = self._keep(os.open(folder, os.O_PATH | os.O_DIRECTORY))
        with suppress(FileNotFoundError):
            self._old_fd = self._keep(os.open(self._name or b".", os.O_PATH, dir_fd=self._folder))
            self._old = os.fstat(self._old_fd)
            refuse_fifo(self._old, self._path)
            self._stored = is_stored(self._old_fd, self._old)
        if self._call.append or not self._stored:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
            flags |= os.O_APPEND if self._call.append else 0
            mode = 0o666 if self._call.mode is None else self._call.mode
            return self._keep(os.open(self._path, flags, mode))
        return self._stage()

    def _stage(self) -> int:
        if self._old:
            # Whoever may write a file may replace it, even if the folder is not theirs.
            syscalls.check_writable(self._old_fd)
            with syscalls.own_ids():
                self._staged = StagedFile(self._folder, 0o600)
        else:
            self._staged = StagedFile(self._folder, 0o666 if self._call.mode is None else 0o600)
        return self._staged.fd

    def _inherit(self, old: os.stat_result) -> None:
        mode = stat.S_IMODE(old.st_mode)
        if os.geteuid():
            mode &= ~(stat.S_ISUID | stat.S_ISGID)  # As a write in place would.
        with syscalls.own_ids():
            os.fchown(self._fd, old.st_uid, old.st_gid)
            with suppress(OSError):  # Not every filesystem has extended attributes.
                name_in_proc, proc = in_own_process(f"fd/{self._old_fd}")
                source = self._keep(os.open(name_in_proc, os.O_RDONLY, dir_fd=proc))
                for name in set(os.listxattr(source)) - {"security.capability"}:
                    os.setxattr(self._fd, name, os.getxattr(source, name))
            os.fchmod(self._fd, mode)

    def _sync_names(self) -> None:
        sync_folder(self._folder)
        for folder in self._new_folders:
            sync_folder(self._keep(os.open(folder + b"/..", os.O_PATH)))

    def _keep(self, fd: int) -> int:
        self._fds.append(fd)
        return fd


def _follow(path: bytes) -> bytes:
    """Where the last component leads, whether or not anything is there."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise os_error(errno.ELOOP, "open")
