"""This process's fork server, from which it gets supervisors: see `supervisor.process.forking`.

This imports little, so that a command can start it before its own imports.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from ..errors import BootError

COMMAND = [sys.executable, "-P", "-m", "keelvm.supervisor"]

_INHERITED = ("PYTHON", "LD_", "LANG", "LC_", "HOME")  # All that it needs to import the same code.
_STATUS = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp", b"Cpus_allowed:")


class Server:
    def __init__(self, command: Sequence[str] = COMMAND, cwd: str = "/") -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                cwd=cwd,
                env=env,
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, daemon=True).start()  # Or it stays a zombie.
        # It ends once nothing uses it, and its supervisors go on.
        weakref.finalize(self, _close, self._socket, self._errors)

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def fork(self, request: bytes, fds: Sequence[int]) -> int:
        """Returns the new supervisor's pid."""
        with self._lock, suppress(ConnectionError, ValueError):
            socket.send_fds(self._socket, [request], fds)
            return int(self._socket.recv(16))
        said = os.pread(self._errors.fileno(), 1 << 16, 0)[-2000:].decode(errors="replace")
        raise BootError(f"the sandbox did not boot: no supervisor could be started. {said}".strip())


def _close(*files: IO[bytes] | socket.socket) -> None:
    for file in files:
        file.close()


_current: tuple[object, Server] | None = None
_choosing = threading.Lock()


def get_ready() -> Server:
    """Start it, unless it runs with all that a child of this thread would inherit now."""
    global _current
    with _choosing:
        inherited = _inherited()
        if not _current or _current[0] != inherited or _current[1].has_ended:
            _current = inherited, Server()
        return _current[1]


def _inherited() -> object:
    found: list[object] = [os.getpid(), os.getpriority(os.PRIO_PROCESS, 0)]
    found += [os.readlink(f"/proc/thread-self/ns/{name}") for name in ("net", "mnt", "user")]
    for name in ("limits", "cgroup", "status"):
        with suppress(FileNotFoundError), open(f"/proc/thread-self/{name}", "rb") as file:
            found += [line for line in file if name != "status" or line.startswith(_STATUS)]
    return found


def _forget() -> None:
    global _choosing
    _choosing = threading.Lock()


os.register_at_fork(after_in_child=_forget)
