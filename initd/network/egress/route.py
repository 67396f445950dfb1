"""The way from the guest's programs to the listener on which the host's gateway accepts.

It leads through a namespace of our own. If the kernel cannot do that, every name gets one address
on loopback, where only port 443 is led to the host, since each such port is lost to the guest.
"""

import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

import trio

from vsock_rpc.wire import tunnels as wire

from ... import console
from ...jobs.table import JobTable
from ...linux import syscalls
from ...machine import Machine
from ...tasks import Tasks
from ..steps import Steps
from ..tunnels import TunnelService
from . import namespace, resolver
from .refusals import Refusals

_LOOPBACK = "127.0.0.2"  # The guest's own servers keep 127.0.0.1.


class Route:
    def __init__(
        self, machine: Machine, tasks: Tasks, jobs: JobTable, tunnels: TunnelService, steps: Steps
    ) -> None:
        self._make_namespace = partial(namespace.make, machine.runtime, jobs.children)
        self._add_listener = partial(tunnels.add_listener, wire.EGRESS, self._describe)
        self._has_nic = machine.has_nic
        self._tasks = tasks
        self._steps = steps
        self._lock = trio.Lock()
        self._namespace: int | None = None
        self._addresses = resolver.Addresses()
        self._names: list[str] = []
        self._ports: set[int] = set()
        self.resolver = ""  # Its address, once `prepare` has run.
        self.refusals = Refusals()
        jobs.before_start.append(self.refusals.note_repeats_again)
        if machine.is_init and not machine.has_nic:
            self.refusals.watch_queries(self._is_allowed)

    def hosts(self) -> list[tuple[str, str]]:
        return [(name, self._address_of(name)) for name in self._addresses.pinned]

    async def prepare(self) -> None:
        """Do the slow part, which depends on no rule."""
        async with self._lock:
            if self.resolver:
                return
            try:
                self._namespace = await self._make_namespace()
            except InterruptedError:  # The kernel is not at fault, so the next rule tries again.
                raise
            except OSError as error:
                console.log(f"the gateway has only port 443, on {_LOOPBACK}: {error}")
            else:
                with syscalls.network_namespace(self._namespace):
                    self.refusals.watch_connections(self._addresses.names, lambda: self._ports)
            self._listen = self._add_listener()
            self.resolver = namespace.ROUTER if self._namespace else _LOOPBACK
            await self._ensure("the gateway's resolver", self._open_resolver)

    async def lead(self, names: list[str], ports: list[int]) -> None:
        await self.prepare()
        self._names = names
        self._addresses.pin(name for name in names if "*" not in name)
        host, self._ports = ("0.0.0.0", set(ports)) if self._namespace else (_LOOPBACK, {443})
        await self._ensure("the gateway's ports", partial(self._listen, host, self._ports))

    async def _ensure(self, subject: str, open_sockets: Callable[[], None]) -> None:
        def step() -> None:
            with syscalls.network_namespace(self._namespace) if self._namespace else nullcontext():
                open_sockets()

        # Back in the loop's thread, or a socket could close under an accept.
        await self._steps.ensure(subject, partial(trio.from_thread.run_sync, step))

    def _open_resolver(self) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((self.resolver, 53))
            self._tasks.start(self._resolve, trio.socket.from_stdlib_socket(sock.dup()))

    async def _resolve(self, sock: trio.socket.SocketType) -> None:
        while True:
            with suppress(OSError):
                query, asker = await sock.recvfrom(512)
                if reply := resolver.answer(query, self._address_of, self._leads_to_gateway):
                    await sock.sendto(reply, asker)

    def _address_of(self, name: str) -> str:
        is_own = name.endswith(".localhost")
        return self._addresses.of(name) if self._namespace and not is_own else _LOOPBACK

    def _describe(self, accepted: socket.socket) -> wire.Dialled:
        address, port = accepted.getsockname()
        return wire.Dialled(self._addresses.names.get(address), port)

    def _is_allowed(self, name: str) -> bool:
        return any(wire.matches(pattern, name) for pattern in self._names)

    def _leads_to_gateway(self, name: str) -> bool:
        """Whether a name resolves to the gateway. With no NIC all do, so that it can explain."""
        return not self._has_nic or self._is_allowed(name)
