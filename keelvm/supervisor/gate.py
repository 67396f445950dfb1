"""The socket that clients dial. It leads to the VMM's only while the guest is configured."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..home.folders import GATE
from ..vmm.machine import SOCKET

_NEXT = ".next.sock"


def open_up() -> None:
    _clear()
    os.link(SOCKET, _NEXT)
    os.replace(_NEXT, GATE)


@contextmanager
def closed() -> Iterator[None]:
    """Clients wait at a socket that never answers, and dial again when the block ends."""
    with socket.socket(socket.AF_UNIX) as waiting_room:
        _clear()
        waiting_room.bind(_NEXT)
        waiting_room.listen(socket.SOMAXCONN)
        os.replace(_NEXT, GATE)
        yield


def _clear() -> None:
    with suppress(FileNotFoundError):
        os.unlink(_NEXT)
