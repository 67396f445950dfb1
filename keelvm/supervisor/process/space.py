"""Noticing that the host's disk is full. A guest learns of that only as an I/O error."""

import errno
import os
import tempfile
import time
from contextlib import suppress

from ...home.folders import Folder

_ROOM = 1024
_PROBE = 1 << 20
_PROBE_INTERVAL = 1.0


class SpaceCheck:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._next_probe = 0.0
        # Written now, so that the message has room when there is no other.
        folder.problem_file.write_bytes(b" " * _ROOM)

    def on_io_error(self) -> None:
        """Record the cause if it lies with the host. The guest's word alone proves nothing."""
        if time.monotonic() < self._next_probe:
            return
        self._next_probe = time.monotonic() + _PROBE_INTERVAL
        try:
            with tempfile.TemporaryFile(dir=self._folder.path) as file:
                os.posix_fallocate(file.fileno(), 0, _PROBE)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._record(os.strerror(error.errno))

    def _record(self, cause: str) -> None:
        message = (
            f"the host's disk under KEELVM_HOME is full ({cause}), so the guest's writes failed: "
            "make room, then stop and start the sandbox"
        )
        with suppress(OSError), open(self._folder.problem_file, "r+b", buffering=0) as file:
            file.write(message.encode().ljust(_ROOM))
