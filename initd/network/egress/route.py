"""The way from the guest's programs to the listener on which the host's gateway accepts.

It leads through a namespace of our own. If the kernel cannot do that, every name gets one address
on loopback, where only port 443 is led to the host, since each such port is lost to the guest.
"""

import socket
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import trio

from vsock_rpc.wire import tunnels as wire

from ... import console
from ...jobs.children import Children
from ...machine import Machine
from ...tasks import Tasks
from ..steps import Steps
from ..tunnels import TunnelService
from . import namespace, resolver
from .addresses import Addresses
from .namespace import Namespace
from .refusals import Refusals

_LOOPBACK = "127.0.0.2"  # The guest's own servers keep 127.0.0.1.


class Route:
    def __init__(
        self,
        machine: Machine,
        tasks: Tasks,
        children: Children,
        tunnels: TunnelService,
        steps: Steps,
    ) -> None:
        self._machine = machine
        self._tasks = tasks
        self._children = children
        self._tunnels = tunnels
        self._steps = steps
        self._lock = trio.Lock()
        self._namespace: Namespace | None = None
        self._is_prepared = False
        self._addresses = Addresses()
        self._names: list[str] = []
        self._ports: set[int] = set()
        self.refusals = Refusals()
        if machine.is_init and not machine.has_nic:
            self.refusals.watch_queries(self._is_allowed)

    @property
    def resolver(self) -> str:
        return namespace.ROUTER if self._namespace else _LOOPBACK

    def hosts(self) -> list[tuple[str, str]]:
        """Each name that has a rule of its own, with its address."""
        pinned = self._addresses.pinned.items()
        return [(name, address if self._namespace else _LOOPBACK) for name, address in pinned]

    async def prepare(self) -> None:
        """Do the slow part, which depends on no rule. It also replaces a deleted interface."""
        async with self._lock:
            if not self._is_prepared:
                await self._make_namespace()
                self._listen = self._tunnels.add_listener(wire.EGRESS, self._describe)
                self._is_prepared = True
                await self._steps.ensure("the gateway's resolver", self._open_resolver)
            elif self._namespace and not namespace.has_interface():
                await self._namespace.join(self._machine.runtime, self._children)

    async def lead(self, names: list[str], ports: list[int]) -> None:
        await self.prepare()
        self._names, self._ports = names, set(ports if self._namespace else [443])
        self._addresses.pin(name for name in names if "*" not in name)
        await self._steps.ensure("the gateway's ports", self._open_ports)

    async def _make_namespace(self) -> None:
        try:
            with ExitStack() as failed:
                failed.callback((made := Namespace()).close)
                await made.join(self._machine.runtime, self._children)
                with made.entered():
                    self.refusals.watch_connections(self._addresses.name_at, self._is_open)
                self._namespace = made
                failed.pop_all()
        except OSError as error:
            console.log(f"the gateway has only port 443, on {_LOOPBACK}: {error}")

    def _entered(self) -> AbstractContextManager[None]:
        return self._namespace.entered() if self._namespace else nullcontext()

    def _open_ports(self) -> None:
        def listen() -> None:
            with self._entered():
                self._listen("0.0.0.0" if self._namespace else _LOOPBACK, self._ports)

        trio.from_thread.run_sync(listen)  # Or a socket could close under an accept.

    def _open_resolver(self) -> None:
        with self._entered(), ExitStack() as failed:
            sock = failed.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((self.resolver, 53))
            failed.pop_all()
        bound = trio.socket.from_stdlib_socket(sock)
        trio.from_thread.run_sync(self._tasks.start, self._resolve, bound)

    async def _resolve(self, sock: trio.socket.SocketType) -> None:
        address_of = self._addresses.of if self._namespace else lambda _: _LOOPBACK
        while True:
            with suppress(OSError):
                query, asker = await sock.recvfrom(512)
                if reply := resolver.answer(query, address_of, self._leads_to_gateway):
                    await sock.sendto(reply, asker)

    def _describe(self, accepted: socket.socket) -> wire.Dialled:
        address, port = accepted.getsockname()
        return wire.Dialled(self._addresses.name_at(address), port)

    def _is_open(self, port: int) -> bool:
        return port in self._ports

    def _is_allowed(self, name: str) -> bool:
        return any(wire.matches(pattern, name) for pattern in self._names)

    def _leads_to_gateway(self, name: str) -> bool:
        """With no other way out, every name does, so that the gateway can say what is missing."""
        return not self._machine.has_nic or self._is_allowed(name)
