"""A web server on loopback, for a person who watches a desktop and for a browser's DevTools.

Other users of this machine and any web page can dial it, so each path begins with a secret. The
page's code is ours and noVNC's, from the host: the guest sends nothing but RFB.
"""

import html
import secrets
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from string import Template

import anyio
import h11
from anyio.abc import SocketListener, SocketStream
from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import ProtocolError

from keelvm_build import cache, debian
from vsock_rpc import AsyncGuest, AsyncTunnel, GuestError
from vsock_rpc.internal import Background, helper_tasks, in_thread

from ..errors import SandboxError
from . import browser, session

_HERE = Path(__file__).parent
_NOVNC = "usr/share/novnc/"
_HEAD_TIMEOUT = 30
_HEADERS = [
    ("connection", "close"),
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),
    (
        "content-security-policy",
        "default-src 'self'; img-src data: blob:; style-src 'unsafe-inline'; "
        "frame-ancestors 'none'",
    ),
]
# One connection's trouble, after which the page connects again.
_LOST = (OSError, GuestError, SandboxError, h11.ProtocolError, ProtocolError)
_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Viewer:
    def __init__(self, guest: AsyncGuest, title: str) -> None:
        self._guest, self._title = guest, title
        self._secret = secrets.token_urlsafe(24)
        self._files: dict[str, bytes] = {}
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._place = f"127.0.0.1:{self._socket.getsockname()[1]}/{self._secret}/"
        self.devtools_url = f"ws://{self._place}devtools"
        self._serving = Background(self._serve)

    async def page_url(self) -> str:
        self._files = self._files or await in_thread(partial(_page_files, self._title))
        return f"http://{self._place}"

    async def stop(self) -> None:
        await self._serving.stop()
        self._socket.close()

    async def _serve(self) -> None:
        async with await SocketListener.from_socket(self._socket) as listener:
            await listener.serve(self._answer)

    async def _answer(self, stream: SocketStream) -> None:
        with suppress(*_LOST, *_GONE):
            async with stream:
                http = h11.Connection(h11.SERVER)
                with anyio.fail_after(_HEAD_TIMEOUT):
                    while (request := http.next_event()) is h11.NEED_DATA:
                        http.receive_data(await stream.receive())
                assert isinstance(request, h11.Request)
                secret, _, path = request.target[1:].partition(b"?")[0].partition(b"/")
                name = (
                    path.decode() if secrets.compare_digest(secret, self._secret.encode()) else "?"
                )
                if name == "vnc":
                    await self._pass_vnc(stream, request)
                elif name == "devtools":
                    await self._pass_devtools(stream, request)
                else:
                    await stream.send(_response(http, name, self._files.get(name)))

    async def _pass_vnc(self, stream: SocketStream, request: h11.Request) -> None:
        websocket = WSConnection(ConnectionType.SERVER)
        websocket.initiate_upgrade_connection([*request.headers], request.target)
        next(websocket.events())

        async def inward() -> None:
            async for data in stream:
                websocket.receive_data(data)
                for event in websocket.events():
                    if isinstance(event, events.CloseConnection):
                        return
                    if isinstance(event, events.BytesMessage):
                        await tunnel.send(bytes(event.data))

        async def outward() -> None:
            while data := await tunnel.receive():
                await stream.send(websocket.send(events.BytesMessage(data)))
            group.cancel_scope.cancel()

        async with await session.open_vnc(self._guest) as tunnel:
            await stream.send(websocket.send(events.AcceptConnection()))
            async with helper_tasks() as group:
                group.start_soon(outward)
                await inward()

    async def _pass_devtools(self, stream: SocketStream, request: h11.Request) -> None:
        # A page would take the guest's answer for one of this origin.
        if (b"upgrade", b"websocket") not in [(k, v.lower()) for k, v in request.headers]:
            return
        path = await browser.devtools_path(self._guest)
        head = h11.Request(method="GET", target=path, headers=[*request.headers])
        async with self._guest.open_tunnel(browser.PORT) as tunnel, helper_tasks() as group:
            await tunnel.send(h11.Connection(h11.CLIENT).send(head))
            group.start_soon(_copy_out, tunnel, stream, group.cancel_scope)
            async for data in stream:
                await tunnel.send(data)


async def _copy_out(tunnel: AsyncTunnel, stream: SocketStream, both: anyio.CancelScope) -> None:
    while data := await tunnel.receive():
        await stream.send(data)
    both.cancel()


def _response(http: h11.Connection, name: str, body: bytes | None) -> bytes:
    status, body = (404, b"There is no such page.\n") if body is None else (200, body)
    kind = "text/javascript" if name.endswith(".js") else "text/html; charset=utf-8"
    headers = [*_HEADERS, ("content-type", kind), ("content-length", str(len(body)))]
    return http.send(h11.Response(status_code=status, headers=headers)) + body


def _page_files(title: str) -> dict[str, bytes]:
    """By their paths behind the secret."""

    def unpack(into: Path) -> None:
        package = debian.read_index().get("novnc")
        debian.extract([package], into, lambda path: path.startswith(_NOVNC))

    top = cache.entry("noVNC", [debian.SUITE], unpack) / _NOVNC
    scripts = (path for path in top.rglob("*.js") if not path.is_symlink())
    page = Template((_HERE / "viewer.html").read_text()).substitute(title=html.escape(title))
    files = {f"novnc/{path.relative_to(top)}": path.read_bytes() for path in scripts}
    return files | {"": page.encode(), "viewer.js": (_HERE / "viewer.js").read_bytes()}
