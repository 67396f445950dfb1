"""The socket that clients dial. It leads to the VMM's only while the guest is configured."""

import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio

import vsock_rpc
from vsock_rpc import internal

from ..home.folders import GATE
from ..vmm.machine import SOCKET

PRIVATE = f"firecracker:{SOCKET}"

_NEXT = ".next.sock"
_TIMEOUT = 120


@asynccontextmanager
async def past() -> AsyncIterator[vsock_rpc.AsyncGuest]:
    """The supervisor's own way in, with a deadline for all that it does there."""
    with anyio.move_on_after(_TIMEOUT) as patience:
        async with vsock_rpc.connect_async(PRIVATE, timeout=None) as guest:
            yield guest
    if patience.cancelled_caught:
        raise vsock_rpc.GuestLost(f"the guest did not answer within {_TIMEOUT} s")


def quietly() -> vsock_rpc.AsyncGuest:
    """For a call that waits for as long as the guest runs."""
    return internal.without_pings(PRIVATE)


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
