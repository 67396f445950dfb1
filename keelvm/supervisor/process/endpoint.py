"""The socket that clients dial, and the supervisor's own way to the guest.

Clients dial `v.sock`. It leads to the VMM's socket only while the guest is configured and its
clock is right. The supervisor dials the VMM's socket itself, and so is never kept waiting.
"""

import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio

import vsock_rpc

from ...home.folders import CLIENT_SOCKET
from ...vmm.machine import SOCKET

# By the working folder itself, since a restore or a pool renames it while clients last.
DIRECT = f"firecracker:/proc/self/cwd/{SOCKET}"
AS_CLIENT = f"firecracker:/proc/self/cwd/{CLIENT_SOCKET}"

_NEXT = ".next.sock"
_TIMEOUT = 120


@asynccontextmanager
async def connect_directly() -> AsyncIterator[vsock_rpc.AsyncGuest]:
    """Raises `GuestLost` if the block is not over in time."""
    with anyio.move_on_after(_TIMEOUT) as deadline:
        async with vsock_rpc.connect_async(DIRECT, timeout=None) as guest:
            yield guest
    if deadline.cancelled_caught:
        raise vsock_rpc.GuestLost(f"the guest did not answer within {_TIMEOUT} s")


def admit_clients() -> None:
    _remove_next()
    os.link(SOCKET, _NEXT)
    os.replace(_NEXT, CLIENT_SOCKET)


@contextmanager
def hold_clients() -> Iterator[None]:
    """Clients wait at a socket that never answers, and dial again when the block ends."""
    with socket.socket(socket.AF_UNIX) as silent:
        _remove_next()
        silent.bind(_NEXT)
        silent.listen(socket.SOMAXCONN)
        os.replace(_NEXT, CLIENT_SOCKET)
        yield


def _remove_next() -> None:
    with suppress(FileNotFoundError):
        os.unlink(_NEXT)
