"""The gateway as the HTTP server that a guest talks to, on port 443 or 80."""

import ssl
from contextlib import closing, suppress

import anyio
from anyio.abc import TaskGroup

from vsock_rpc.internal import AsyncTunnel, helper_tasks

from ..config import rules
from ..config.rules import Rule
from . import authority, exchange
from .authority import Authority
from .flows import Flow, LogEntry
from .http.http1 import Http1
from .http.http2 import Http2, Stream
from .http.messages import CLOSED, GUEST, Broken, Channel, Refusal, Request
from .http.streams import Connection
from .secrets.responses import Filter, SecretFilter
from .upstream.pool import Pool

_LINGER = 5
_NO_NAME = "keelvm.invalid"


class HttpServer:
    """Serves the requests on one connection from the guest."""

    _group: TaskGroup

    def __init__(self, flow: Flow, stream: Connection, tunnel: AsyncTunnel) -> None:
        self._flow = flow
        self._stream = stream
        self._tunnel = tunnel
        self._is_plain = flow.port == rules.HTTP_PORT
        self._pool: Pool | None = None

    async def serve_tls(self, ca: Authority) -> None:
        def choose_certificate(tls: ssl.SSLObject, name: str | None, _: object) -> None:
            """Even a forbidden name gets a certificate, so that the guest can read the refusal."""
            self._flow.name = rules.as_name(name)
            tls.context = ca.context(self._flow.name or _NO_NAME)

        context = authority.server_context()
        context.sni_callback = choose_certificate
        try:
            await self._stream.start_tls(context)
        except Broken as error:
            LogEntry(self._flow).write(None, str(error), allowed=False)
            raise
        await self.serve()

    async def serve(self) -> None:
        async with helper_tasks() as self._group:
            try:
                await (self._http2() if self._stream.speaks_h2 else self._http1())
            finally:
                if self._pool:
                    self._pool.close()
        # Closing while a body still arrives would send a reset, which could overtake our response.
        await self._tunnel.send_eof()
        self._flow.scope.deadline = anyio.current_time() + _LINGER
        while await self._tunnel.receive():
            pass

    async def _http2(self) -> None:
        async def serve(channel: Stream) -> None:
            with closing(channel), suppress(Broken), channel.cancel_scope:
                await self._exchange(channel)
                with anyio.move_on_after(_LINGER):  # Some clients take any reset for a failure.
                    await channel.drain()

        await Http2(self._stream, lambda channel: self._group.start_soon(serve, channel)).run()

    async def _http1(self) -> None:
        connection = Http1(self._stream, is_client=False)
        with suppress(Broken):
            await self._exchange(connection)
            while connection.start_next_exchange():
                await self._exchange(connection)

    async def _exchange(self, guest: Channel) -> None:
        try:
            request = await guest.receive()
        except Broken as error:
            if error.problem != CLOSED:
                LogEntry(self._flow).write(400, str(error), allowed=False)
                await exchange.answer(guest, 400, "the request is malformed", has_body=True)
            raise
        assert isinstance(request, Request)
        host = request.host.lower().removesuffix(b":%d" % self._flow.port).removesuffix(b".")
        if self._is_plain and host:  # HTTP/1.0 may have no Host header.
            self._flow.name = rules.as_name(host.decode("latin-1"))
        elif self._is_plain:
            host = (self._flow.name or "").encode()
        with self._flow.busy():
            await self._answer(guest, request._replace(host=host))

    async def _answer(self, guest: Channel, request: Request) -> None:
        def prepare() -> Request:
            if not (own := secrets.for_host.get(pool.name)) or pool.rule.transport != "https":
                return request
            if is_once:
                entry.note = "it got no secret, since no rule allows it"
                return request
            headers, entry.secrets, entry.note = own.fill(request.headers)
            return request._replace(headers=headers)

        entry, filter_, secrets = LogEntry(self._flow, request), Filter(), self._flow.limits.secrets
        try:
            self._check(request)
            rule, is_once = await self._flow.admit(request)
            entry.goes_by(rule)
            pool = self._pool_for(rule.whole)
            if mask := secrets.masks.get(pool.name):
                filter_ = SecretFilter(pool.name, mask, entry.note_echo)
            await exchange.forward(
                guest, prepare, pool, filter_, entry.write, lambda: secrets.renew(entry.secrets)
            )
        except (Refusal, Broken) as error:
            reason = filter_.text(str(error))
            if entry.written or (isinstance(error, Broken) and error.peer == GUEST):
                entry.write(None, reason)
                raise
            status = error.status if isinstance(error, Refusal) else 502
            if status == 502 and self._is_plain and pool.rule.port != rules.HTTP_PORT:
                reason += f". That was over HTTPS. For plain HTTP, add the rule http://{pool.name}"
            entry.write(status, reason, allowed=isinstance(error, Broken))
            await exchange.answer(guest, status, reason, has_body=request.method != b"HEAD")
        finally:
            entry.write(None, "it was cut short")

    def _check(self, request: Request) -> None:
        name, host = self._flow.name, request.host.decode("latin-1")
        if name and host != name:
            raise Refusal(403, f"TLS asked for {name}, and the Host header for {host[:255]!r}")
        is_path = request.target[:1] in (b"/", b"*")
        if request.method.upper() in (b"CONNECT", b"TRACE") or not is_path:
            raise Refusal(403, "the gateway takes no CONNECT, no TRACE and no whole URL as a path")

    def _pool_for(self, rule: Rule) -> Pool:
        """On port 80, each request on a connection may name another host."""
        name = self._flow.name
        assert name
        if not self._pool or (self._pool.name, self._pool.rule) != (name, rule):
            if self._pool:
                self._pool.close()
            self._pool = Pool(self._group, name, rule, self._flow.limits.proxy)
        return self._pool
