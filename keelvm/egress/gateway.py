"""Serving a guest's connections: TLS, the rules, and the log."""

import math
import ssl
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from vsock_rpc.internal import AsyncTunnel, helper_tasks

from ..config import rules
from ..config.rules import Rule
from . import authority, exchange, log
from .authority import Authority
from .http.http1 import Http1
from .http.http2 import Http2, Stream
from .http.messages import CLOSED, Broken, Channel, Refusal, Request
from .http.streams import TlsConnection
from .log import EgressRecord
from .secrets import Swap
from .upstream import Upstream

MAX_REQUESTS = 512
IDLE_TIMEOUT = 120
_LINGER = 5
_GUEST = "the guest"
_NO_NAME = "keelvm.invalid"


class Gateway:
    """One sandbox's HTTPS proxy. `secrets` maps each host to its secrets' names and values."""

    def __init__(
        self, sandbox: str, ca: Authority, log_file: Path, secrets: Mapping[str, Mapping[str, str]]
    ) -> None:
        self.sandbox = sandbox
        self.ca = ca
        self.log_file = log_file
        self.secrets = secrets
        self.rules: Sequence[Rule] = ()
        self.requests = 0
        self._connections: set[_Connection] = set()

    def set_rules(self, new: Sequence[Rule]) -> None:
        """Replace the rules, and cut each connection whose matching rule has changed."""
        for connection in self._connections:
            old = connection.name and rules.find(self.rules, connection.name)
            if old and old != rules.find(new, connection.name or ""):
                connection.scope.cancel()
        self.rules = new

    async def serve(self, tunnel: AsyncTunnel) -> None:
        self._connections.add(connection := _Connection(self))
        try:
            with suppress(Broken, OSError), connection.scope:
                await connection.serve(tunnel)
        except Exception:  # A bug in the gateway must not end the sandbox.
            traceback.print_exc()
        finally:
            self._connections.remove(connection)
            tunnel._exchange.close()


class _Connection:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._active_requests = 0
        self.name: str | None = None
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + IDLE_TIMEOUT)

    async def serve(self, tunnel: AsyncTunnel) -> None:
        stream, context = TlsConnection(_GUEST), authority.server_context()
        context.sni_callback = self._choose_certificate
        try:
            await stream.handshake(tunnel.send, tunnel.receive, context)
        except Broken as error:
            self._log_failure(error)
            return
        async with helper_tasks() as group:
            with closing(Upstream(group, self.name or _NO_NAME)) as self._upstream:
                await (self._http2(stream, group) if stream.speaks_h2 else self._http1(stream))
        # Closing while a body still arrives would send a reset, which could overtake our response.
        await tunnel.send_eof()
        with anyio.move_on_after(_LINGER):
            while await tunnel.receive():
                pass

    def _log_failure(self, error: Broken, status: int | None = None) -> None:
        record = EgressRecord(
            time=time.time(), host=self.name, allowed=False, status=status, problem=str(error)
        )
        log.write(self._gateway.log_file, record)

    def _choose_certificate(self, tls: ssl.SSLObject, name: str | None, _: object) -> None:
        """Even a forbidden name gets a certificate, so that the guest can read the refusal."""
        name = (name or "").lower().removesuffix(".")
        self.name = name if rules.is_name(name) else None
        tls.context = self._gateway.ca.context(self.name or _NO_NAME)

    async def _http2(self, stream: TlsConnection, group: TaskGroup) -> None:
        async def serve(channel: Stream) -> None:
            with closing(channel), suppress(Broken), channel.cancel_scope:
                await self._exchange(channel)
                with anyio.move_on_after(_LINGER):  # Some clients take any reset for a failure.
                    await channel.drain()

        await Http2(stream, lambda channel: group.start_soon(serve, channel)).run()

    async def _http1(self, stream: TlsConnection) -> None:
        connection = Http1(stream, is_client=False)
        with suppress(Broken):
            await self._exchange(connection)
            while connection.start_next_exchange():
                await self._exchange(connection)

    async def _exchange(self, guest: Channel) -> None:
        try:
            request = await guest.receive()
        except Broken as error:
            if error.problem != CLOSED:
                self._log_failure(error, 400)
                await exchange.answer(guest, 400, "the request is malformed", has_body=True)
            raise
        assert isinstance(request, Request)
        self._active_requests, self.scope.deadline = self._active_requests + 1, math.inf
        self._gateway.requests += 1
        try:
            await self._answer(guest, request)
        finally:
            self._gateway.requests -= 1
            self._active_requests -= 1
            if not self._active_requests:
                self.scope.deadline = anyio.current_time() + IDLE_TIMEOUT

    async def _answer(self, guest: Channel, request: Request) -> None:
        swap = Swap(self._gateway.secrets.get(self.name or "", {}))
        entry = _LogEntry(self._gateway.log_file, self.name, request, swap)
        try:
            rule = self._check(request)
            request = request._replace(
                host=_normalize_host(request.host), headers=swap.put_in(request.headers)
            )
            async with self._upstream.open_request(rule, request) as upstream:
                await exchange.relay(guest, upstream, swap, entry.write)
        except (Refusal, Broken) as error:
            reason = swap.hide(str(error).encode()).decode()
            if entry.written or (isinstance(error, Broken) and error.peer == _GUEST):
                entry.write(None, reason)
                raise
            status = error.status if isinstance(error, Refusal) else 502
            entry.write(status, reason, allowed=isinstance(error, Broken))
            await exchange.answer(guest, status, reason, has_body=request.method != b"HEAD")
        finally:
            entry.write(None, "it was cut short")

    def _check(self, request: Request) -> Rule:
        gateway, host = self._gateway, _normalize_host(request.host).decode("latin-1")
        if not self.name:
            raise Refusal(403, "the gateway goes by names, and TLS asked for none")
        if host != self.name:
            raise Refusal(403, f"TLS asked for {self.name}, and the Host header for {host[:255]!r}")
        if not (rule := rules.find(gateway.rules, self.name)):
            fix = f"keelvm egress allow {gateway.sandbox} {self.name}"
            raise Refusal(403, f"{self.name} is not allowed. To allow it, on the host: {fix}")
        if request.method.upper() in (b"CONNECT", b"TRACE") or request.target[:1] not in (
            b"/",
            b"*",
        ):
            raise Refusal(403, "the gateway takes no CONNECT, no TRACE and no whole URL as a path")
        if gateway.requests > MAX_REQUESTS:
            raise Refusal(429, f"this sandbox has {MAX_REQUESTS} requests under way")
        return rule


class _LogEntry:
    """A request's line in the log. It is written once, before the guest sees the response."""

    def __init__(self, file: Path, host: str | None, request: Request, swap: Swap) -> None:
        self._file, self._host, self._request, self._swap = file, host, request, swap
        self._began = time.time()
        self.written = False

    def write(
        self, status: int | None, problem: str | None = None, *, allowed: bool = True
    ) -> None:
        if self.written:
            return
        self.written = True
        record = EgressRecord(
            time=round(self._began, 3),
            host=self._host,
            method=self._request.method[:32].decode(errors="replace"),
            path=self._request.target.partition(b"?")[0][:1024].decode(errors="replace"),
            allowed=allowed,
            status=status,
            seconds=round(time.time() - self._began, 3),
            secrets=self._swap.used,
            problem=problem,
        )
        log.write(self._file, record)


def _normalize_host(host: bytes) -> bytes:
    return host.lower().removesuffix(b":443").removesuffix(b".")
