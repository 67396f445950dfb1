"""Names and trust as the host sets them, and the port that leads to its gateway."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import trio

from vsock_rpc.wire import tunnels as wire
from vsock_rpc.wire.errors import Unsupported

from ..jobs.launch import check_env
from ..jobs.table import JobTable
from ..machine import Machine
from ..rpc.connection import Connection
from ..rpc.server import Handlers
from ..tasks import Tasks
from . import etc, hostnames, resolver
from .tunnels import TunnelService

ADDRESS = "127.0.0.2"  # The guest's own servers keep 127.0.0.1.


class NetworkService:
    def __init__(
        self, machine: Machine, tasks: Tasks, jobs: JobTable, tunnels: TunnelService
    ) -> None:
        self._machine = machine
        self._tasks = tasks
        self._jobs = jobs
        self._tunnels = tunnels
        self._hosts: Mapping[str, str] = {}
        self._names: list[str] | None = None  # None until there is a gateway.
        self._lock = trio.Lock()

    def handlers(self) -> Handlers:
        return {wire.Egress: self.egress}

    async def set_names(self, hostname: str | None, hosts: Mapping[str, str] | None) -> None:
        async with self._lock:
            if hostname is not None:
                socket.sethostname(hostname)
            self._hosts = self._hosts if hosts is None else hosts
            pinned = [(name, ADDRESS) for name in self._names or () if "*" not in name]
            await trio.to_thread.run_sync(etc.set_hosts, [*self._hosts.items(), *pinned])

    async def trust(self, ca: bytes) -> None:
        async with self._lock:
            self._jobs.env["ca"] = await trio.to_thread.run_sync(etc.trust, ca)

    async def egress(self, call: wire.Egress, connection: Connection) -> None:
        if not self._machine.is_init:
            raise Unsupported("a plain service has no gateway")
        check_env(call.env)
        hostnames.check(None, {name.replace("*", "x", 1): ADDRESS for name in call.names})
        if self._names is None:
            self._open()
        self._names, self._jobs.env["egress"] = call.names, call.env
        async with self._lock:
            resolvers = [ADDRESS, *self._machine.resolvers]
            await trio.to_thread.run_sync(partial(etc.set_resolvers, resolvers))
        await self.set_names(None, None)
        if call.ca:
            await self.trust(call.ca)

    def _open(self) -> None:
        sock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((ADDRESS, 53))
            self._tunnels.keep_listening(wire.EGRESS, ADDRESS, 443)
        except OSError:
            sock.close()
            raise
        self._tasks.start(self._resolve, trio.socket.from_stdlib_socket(sock))

    async def _resolve(self, sock: trio.socket.SocketType) -> None:
        while True:
            with suppress(OSError):
                query, asker = await sock.recvfrom(512)
                if reply := resolver.answer(query, ADDRESS, self._leads_to_gateway):
                    await sock.sendto(reply, asker)

    def _leads_to_gateway(self, name: str) -> bool:
        """With no other way out, every name does, so that the gateway can say what is missing."""
        return not self._machine.has_nic or any(wire.matches(p, name) for p in self._names or ())
