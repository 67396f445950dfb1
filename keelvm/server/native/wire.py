"""Passing a guest's wire through, unchanged.

ASGI has no way to hand a connection over. So a request for the wire takes its connection from the
HTTP server, before any route sees it.
"""

import asyncio
import re
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import parse_qs, unquote

import anyio
import h11
from starlette.datastructures import Headers

from vsock_rpc import GuestError
from vsock_rpc.internal import Disconnected, NotListening, Socket, dial, helper_tasks, new_socket

from ...errors import NoSuchSandbox, SandboxError
from ...home import keys
from ...home.keys import Key
from ...hosts.remote.protocol import PREFIX
from .. import metrics
from ..errors import ApiError
from ..keyring import Keyring
from ..service import Service
from .verbs import Verbs

_TARGET = re.compile(re.escape(PREFIX).encode() + rb"/sandboxes/([\w.%+-]+)/wire(?:\?([!-~]*))?")
_KEY_INTERVAL = 2
_PIECE = 1 << 20
_SWITCHING = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: keelvm-wire\r\n\r\n"
)


def take_over(keyring: Keyring, service: Service, request: h11.Request) -> asyncio.Protocol | None:
    """None unless the request is for the wire."""
    if request.method != b"GET" or not _TARGET.fullmatch(request.target):
        return None
    serve = partial(_serve, request, keyring, service)
    return asyncio.StreamReaderProtocol(asyncio.StreamReader(_PIECE), serve)


async def _serve(
    request: h11.Request,
    keyring: Keyring,
    service: Service,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    try:
        if not (key := keyring.find(Headers(raw=list(request.headers)))):
            raise ApiError(401, "")
        with await _open(request, Verbs(service, key)) as guest, metrics.WIRES.track_inprogress():
            writer.write(_SWITCHING)
            await _splice(guest, key, reader, writer)
    except ApiError as error:
        writer.write(
            b"HTTP/1.1 %d Refused\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % error.status
        )
    except asyncio.CancelledError:  # The server is stopping, which asyncio would log as a failure.
        writer.transport.abort()
    finally:
        writer.close()


async def _open(request: h11.Request, verbs: Verbs) -> Socket:
    asked = _TARGET.fullmatch(request.target)
    assert asked
    identity = parse_qs((asked[2] or b"").decode()).get("identity", [None])[0]
    frozen = list[bool]()
    try:
        handle = await verbs.find(unquote(asked[1]), identity)
        if handle.is_saving():
            raise ApiError(423, "")
        with ExitStack() as unless_dialled:
            guest = unless_dialled.enter_context(new_socket(handle.address))
            await dial(guest, handle.address, lambda: frozen.append(True))
            unless_dialled.pop_all()
    except (NoSuchSandbox, NotListening):
        raise ApiError(409, "") from None
    except (Disconnected, SandboxError, GuestError, OSError):
        raise ApiError(423 if frozen else 502, "") from None
    return guest


async def _splice(
    guest: Socket, key: Key, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Until either side closes. What that side has sent is passed on first."""

    async def to_guest() -> None:
        with suppress(OSError):
            while data := await reader.read(_PIECE):
                try:
                    await guest.send(data)
                except OSError:
                    return  # What the guest said before it closed is still on its way.
        group.cancel_scope.cancel()

    async def end_with_key() -> None:
        while keys.named(key.name) == key:  # noqa: ASYNC110
            await anyio.sleep(_KEY_INTERVAL)
        group.cancel_scope.cancel()

    async with helper_tasks() as group:
        group.start_soon(to_guest)
        if key.name:
            group.start_soon(end_with_key)
        with suppress(OSError):
            while data := await guest.receive():
                writer.write(data)
                await writer.drain()
