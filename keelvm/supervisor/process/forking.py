"""Forking a supervisor for each of one program's sandboxes, and ending when that program does.

So the imports are done once, and the supervisors share the memory that those take. This process
never sees a secret: a supervisor gets its environment and its `Launch` from a pipe of its own.
"""

import fcntl
import gc
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

import anyio
import msgspec

from ..protocol import Fork
from . import running

_MAX_FDS = 8


def serve() -> None:
    """Stdin is a socket. Each request is a `Fork` with its descriptors. The answer is a pid."""
    anyio.run(anyio.sleep, 0)  # It imports its backend.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests, gateways = socket.socket(fileno=os.dup(0)), 0
    while (received := socket.recv_fds(requests, 1 << 16, _MAX_FDS))[0]:
        request, fds = msgspec.json.decode(received[0], type=Fork), received[1]
        gateways += request.has_gateway
        if gateways == 2:  # The first imports it itself, while its VMM starts.
            with suppress(ImportError):
                from . import egress  # noqa: F401
        gc.freeze()
        if not (pid := os.fork()):
            requests.close()
            try:
                _become(request, fds)
                anyio.run(running.main)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        for fd in fds:
            os.close(fd)
        requests.send(b"%d" % pid)


def _become(request: Fork, fds: Sequence[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    spare = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*request.numbers, *fds) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(spare, request.numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request.folder)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        os._exit(0)  # Our starter has failed, or was killed.
    os.environb.clear()
    os.environb.update(msgspec.json.decode(line, type=list[tuple[bytes, bytes]]))
    time.tzset()
