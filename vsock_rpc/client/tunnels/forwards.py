"""Ports that keep listening, at either end, and open a tunnel for each connection."""

import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import anyio

from ...wire.errors import Conflict, GuestError, GuestRebooted, InvalidArgument
from ...wire.system import Ping
from ...wire.tunnels import Accept, Listen, Unlisten
from ..arguments import Text
from ..tasks import Background, helper_tasks
from ..transport.link import Link, new_id
from ..transport.retries import Exchange
from ..transport.sockets import Socket
from .tunnel import AsyncTunnel, connect_call, establish

log = logging.getLogger("vsock_rpc")

_RETRY_DELAY = 0.5
_UNLISTEN_TIMEOUT = 5.0


class AsyncForward:
    """A forwarded port, made by `forward` or `reverse`.

    It listens on `port` until it, or its client, is closed.
    """

    def __init__(
        self, link: Link, port: int, route: str, serve: Callable[[], Awaitable[None]]
    ) -> None:
        self.port = port
        self._route = route
        self._link = link
        self._task = Background(serve)
        link.forwards.add(self._task)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._route}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop listening, and reset the connections that are still open."""
        self._link.forwards.discard(self._task)
        await self._task.stop()


async def into_guest(link: Link, target: int | Text, host: str, port: int) -> AsyncForward:
    call = connect_call(target)
    family, _, _, _, address = (
        await anyio.getaddrinfo(host, _port(port), type=socket.SOCK_STREAM)
    )[0]
    listener = Socket(socket.create_server(address, family=family, backlog=socket.SOMAXCONN))

    async def serve_one(sock: Socket) -> None:
        with sock:
            try:
                sock.reset_on_close(True)
                tunnel = await establish(link, call)
            except (OSError, GuestError) as error:
                log.warning("cannot reach %s in the guest: %s", target, error)
            else:
                await relay(sock, tunnel)

    async def serve() -> None:
        with listener:
            async with anyio.create_task_group() as group:
                while True:
                    try:
                        group.start_soon(serve_one, await listener.accept())
                    except OSError:  # Out of descriptors.
                        await anyio.sleep(_RETRY_DELAY)

    port = listener.raw.getsockname()[1]
    return AsyncForward(link, port, f"from host port {port} to {target!r} in the guest", serve)


async def out_of_guest(link: Link, target: tuple[str, int], port: int) -> AsyncForward:
    host, host_port = target
    await anyio.getaddrinfo(host, _port(host_port), type=socket.SOCK_STREAM)  # Fail early.
    listener = _GuestListener(link, _port(port))
    await listener.open()

    async def serve_one(tunnel: AsyncTunnel) -> None:
        try:
            sock = await _dial(host, host_port)
        except OSError as error:
            log.warning("cannot reach %s:%d for the guest: %s", host, host_port, error)
        else:
            with sock:
                await relay(sock, tunnel)
        finally:
            tunnel._exchange.close()

    async def serve() -> None:
        try:
            async with anyio.create_task_group() as group:
                while tunnel := await listener.accept():
                    group.start_soon(serve_one, tunnel)
        finally:
            await listener.close()

    route = f"from guest port {listener.port} to {host}:{host_port}"
    return AsyncForward(link, listener.port, route, serve)


class _GuestListener:
    """A port in the guest. Its link may have it opened again in a later boot."""

    def __init__(self, link: Link, port: int) -> None:
        self.port = port
        self._link = link
        self._id = ""
        self._boot: str | None = None
        self._opening = anyio.Lock()

    async def open(self) -> None:
        """Listen, unless this boot of the guest does so already."""
        link = self._link
        async with self._opening:
            if self._boot:
                with suppress(GuestRebooted):
                    await link.call(Ping(link.owner), self._boot)
                    return
            call = Listen(link.owner, self.port, id=new_id())
            listening = Exchange(link, call)
            self.port = (await listening.result()).port
            link.leases.discard(self._id)
            self._id, self._boot = call.id, listening.boot
            link.leases.add(self._id)
            link.listeners.add(self.open)

    async def accept(self) -> AsyncTunnel | None:
        """None once the guest no longer listens."""
        while True:
            boot = self._boot
            try:
                return await _accept(self._link, Accept(self._id), boot)
            except (GuestRebooted, Conflict) as error:
                reason: Exception = error
            if self._link.outlasts_boots:
                try:
                    await self.open()
                except (OSError, GuestError) as error:
                    reason = error
            if self._boot == boot:
                log.warning("a guest port no longer leads to the host: %s", reason)
                return None

    async def close(self) -> None:
        self._link.listeners.discard(self.open)
        self._link.leases.discard(self._id)
        with anyio.move_on_after(_UNLISTEN_TIMEOUT, shield=True), suppress(GuestError, OSError):
            await self._link.call(Unlisten(self._id), self._boot)


def _port(port: int) -> int:
    if not 0 <= port <= 0xFFFF:
        raise InvalidArgument(f"{port} is not a port: those go up to 65535")
    return port


async def accept(link: Link, call: Accept) -> AsyncTunnel | None:
    """None if the guest has no such listener."""
    try:
        return await _accept(link, call, None)
    except (GuestRebooted, Conflict):
        return None


async def _accept(link: Link, call: Accept, boot: str | None) -> AsyncTunnel:
    while True:
        try:
            return await establish(link, call, boot)
        except (GuestRebooted, Conflict):
            raise
        except (OSError, GuestError):  # The guest may only be paused, or short of connections.
            await anyio.sleep(_RETRY_DELAY)


async def _dial(host: str, port: int) -> Socket:
    failure = OSError(errno.EHOSTUNREACH, "it has no address")
    for family, _, _, _, address in await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        sock = Socket(socket.socket(family))
        try:
            await sock.connect(address)
            return sock
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError):
                raise
            failure = error
    raise failure


async def relay(sock: Socket, tunnel: AsyncTunnel) -> None:
    """Until both directions have ended. If it breaks first, both peers get a reset."""
    sent = anyio.Event()

    async def inward() -> None:
        while data := await sock.receive():
            await tunnel.send(data)
        await tunnel.send_eof()
        sent.set()

    try:
        with suppress(OSError, GuestError):
            sock.reset_on_close(True)
            sock.raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with helper_tasks() as group:
                group.start_soon(inward)
                try:
                    while data := await tunnel.receive():
                        await sock.send(data)
                except OSError:
                    tunnel._exchange.close()  # Before `inward` can mistake the reset for an end.
                    raise
                sock.raw.shutdown(socket.SHUT_WR)
                sock.reset_on_close(False)
                await sent.wait()
            await tunnel.aclose()
    finally:
        tunnel._exchange.close()
