"""The pool of connections to an upstream server. Each connection from the guest has its own."""

import select
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import lru_cache

import anyio
from anyio.abc import TaskGroup

from vsock_rpc.internal import Socket

from ..config import rules
from ..config.rules import Rule
from .http.http1 import Http1
from .http.http2 import Http2
from .http.messages import Broken, Channel, Refusal, Request
from .http.streams import TlsConnection

_DIAL_TIMEOUT = 30
_ADDRESS_TIMEOUT = 4  # For all but the last address, so a dead one leaves time for the rest.
_MAX_IDLE = 8


class Upstream:
    def __init__(self, group: TaskGroup, name: str) -> None:
        self._group = group
        self._name = name
        self._shared: list[Http2] = []
        self._idle: list[tuple[Http1, Socket]] = []
        self._dial_lock = anyio.Lock(fast_acquire=True)
        self._has_no_h2 = False

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    @asynccontextmanager
    async def open_request(self, rule: Rule, request: Request) -> AsyncIterator[Channel]:
        """Send the request's head, and yield the channel for its body and the response."""
        with anyio.move_on_after(_DIAL_TIMEOUT) as deadline:
            found = await self._connection(rule, request.websocket)
        if deadline.cancelled_caught:
            raise Broken(self._name, f"did not answer within {_DIAL_TIMEOUT} s")
        if isinstance(found, Http2):
            with closing(found.open()) as stream:
                await stream.send(request)
                yield stream
            return
        connection, sock = found
        with ExitStack() as cleanup:
            cleanup.enter_context(sock)
            await connection.send(request)
            yield connection
            if connection.start_next_exchange() and len(self._idle) < _MAX_IDLE:
                self._idle.append(found)
                cleanup.pop_all()

    async def _connection(self, rule: Rule, websocket: bool) -> Http2 | tuple[Http1, Socket]:
        if not (websocket or self._has_no_h2):
            async with self._dial_lock:  # So that simultaneous first requests share one connection.
                if shared := next((c for c in self._shared if c.has_room), None):
                    return shared
                if not self._has_no_h2:
                    return await self._open(rule, offer_h2=True)
        while self._idle:
            connection, sock = self._idle.pop()
            (poll := select.poll()).register(sock.raw, select.POLLIN)
            if not poll.poll(0):  # An idle connection is readable only if it is being closed.
                return connection, sock
            sock.close()
        return await self._open(rule, offer_h2=False)

    async def _open(self, rule: Rule, *, offer_h2: bool) -> Http2 | tuple[Http1, Socket]:
        async def send(data: bytes) -> None:
            with suppress(
                OSError
            ):  # An upstream that has stopped reading may still have responded.
                await sock.send(data)

        with ExitStack() as failed:
            sock = failed.enter_context(await _dial(rule, self._name))
            stream = TlsConnection(self._name)
            await stream.handshake(send, sock.receive, _context(rule.ca, offer_h2), self._name)
            failed.pop_all()
        if not stream.speaks_h2:
            self._has_no_h2 |= offer_h2
            return Http1(stream, is_client=True), sock
        self._group.start_soon(self._run_shared, shared := Http2(stream, None), sock)
        await shared.settings_received.wait()
        if shared.failure:
            raise Broken(self._name, shared.failure)
        return shared

    async def _run_shared(self, connection: Http2, sock: Socket) -> None:
        self._shared.append(connection)
        with sock:
            await connection.run()
        self._shared.remove(connection)


async def _dial(rule: Rule, name: str) -> Socket:
    """Resolve once and connect only to the checked addresses, which defeats DNS rebinding."""
    host, port = rule.route or (name, 443)
    try:
        found = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Broken(host, f"cannot be resolved: {error}") from None
    if rules.forbidden_address(rule, (str(entry[4][0]) for entry in found)):
        raise Refusal(
            403,
            f"{name} has a private address, which the rule {rule.name} does not cover. "
            f"To allow it, add the rule {name}",
        )
    reason = "it has no address"
    for entry in found:
        with (
            ExitStack() as failed,
            anyio.move_on_after(None if entry is found[-1] else _ADDRESS_TIMEOUT),
        ):
            try:
                sock = failed.enter_context(Socket(socket.socket(entry[0])))
                await sock.connect(entry[4])
            except OSError as error:
                reason = error.strerror or reason
                continue
            sock.raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            failed.pop_all()
            return sock
    raise Broken(name, f"cannot be reached: {reason}")


@lru_cache(maxsize=32)
def _context(ca: str | None, offer_h2: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca)
    context.set_alpn_protocols(["h2", "http/1.1"] if offer_h2 else ["http/1.1"])
    return context
