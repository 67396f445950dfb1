"""Passing a guest's wire through, unchanged.

ASGI has no way to hand a connection over. So each new connection is first looked at here, and goes
to the HTTP server unless its first request asks for the wire.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast
from urllib.parse import parse_qs, unquote

from starlette.datastructures import Headers

from vsock_rpc import GuestError
from vsock_rpc.internal import Disconnected, NotListening, Socket, dial, helper_tasks, new_socket

from ...errors import NoSuchSandbox, SandboxError
from ...hosts.base import Handle
from ...hosts.remote.protocol import PREFIX
from .. import keys, metrics
from ..errors import ApiError

Finder = Callable[[str, str | None], Awaitable[Handle]]

_START = f"GET {PREFIX}/sandboxes/".encode()
_REQUEST = re.compile(re.escape(_START) + rb"([\w.%-]+)/wire(?:\?([!-~]*))? HTTP/1\.1\r\n")
_MAX_HEAD = 16 << 10
_HEAD_TIMEOUT = 60
_PIECE = 1 << 20
_SWITCHING = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: keelvm-wire\r\n\r\n"
)


def protocol_class(
    http: Callable[..., asyncio.Protocol], key: str, find: Finder
) -> type[asyncio.Protocol]:
    """For uvicorn, in place of `http`. `find` takes a sandbox's name and identity."""

    class Sorting(asyncio.Protocol):
        def __init__(self, **arguments: Any) -> None:
            self._arguments, self._head = arguments, b""

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self._transport = cast(asyncio.Transport, transport)
            self._timer = asyncio.get_running_loop().call_later(_HEAD_TIMEOUT, transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()

        def data_received(self, data: bytes) -> None:
            self._head += data
            if _START.startswith(self._head[: len(_START)]) and b"\r\n\r\n" not in self._head:
                if len(self._head) > _MAX_HEAD:
                    self._transport.close()
                return
            self._timer.cancel()
            head, _, rest = self._head.partition(b"\r\n\r\n")
            chosen: asyncio.Protocol
            if _REQUEST.match(head + b"\r\n"):
                serve = partial(_serve, head + b"\r\n", key, find)
                chosen, data = (
                    asyncio.StreamReaderProtocol(asyncio.StreamReader(_PIECE), serve),
                    rest,
                )
            else:
                chosen, data = http(**self._arguments), self._head
            self._transport.set_protocol(chosen)
            chosen.connection_made(self._transport)
            chosen.data_received(data)

    return Sorting


async def _serve(
    head: bytes, key: str, find: Finder, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        with await _open(head, key, find) as guest, metrics.WIRES.track_inprogress():
            writer.write(_SWITCHING)
            await _splice(guest, reader, writer)
    except ApiError as error:
        writer.write(
            b"HTTP/1.1 %d Refused\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % error.status
        )
    except asyncio.CancelledError:  # The server is stopping, which asyncio would log as a failure.
        pass
    finally:
        writer.close()


async def _open(head: bytes, key: str, find: Finder) -> Socket:
    asked = _REQUEST.match(head)
    assert asked
    lines = (line.partition(b":") for line in head.split(b"\r\n")[1:])
    keys.check(Headers(raw=[(name.lower(), value.strip()) for name, _, value in lines]), key)
    identity = parse_qs((asked[2] or b"").decode()).get("identity", [None])[0]
    guest, frozen = None, list[bool]()
    try:
        handle = await find(unquote(asked[1]), identity)
        if not handle.is_saving():
            await dial(
                guest := new_socket(handle.address), handle.address, lambda: frozen.append(True)
            )
            return guest
        status = 423
    except (NoSuchSandbox, NotListening):
        status = 409
    except (Disconnected, SandboxError, GuestError, OSError):
        status = 423 if frozen else 502
    if guest:
        guest.close()
    raise ApiError(status, "")


async def _splice(
    guest: Socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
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

    async with helper_tasks() as group:
        group.start_soon(to_guest)
        with suppress(OSError):
            while data := await guest.receive():
                writer.write(data)
                await writer.drain()
