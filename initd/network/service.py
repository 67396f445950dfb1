"""Names and trust as the host sets them, and the port that leads to its gateway.

Jobs can fill the disk, spoil /etc and take our ports. That fails only a call whose user asked for
`hosts` or a `ca`. Every other step is tried again until it succeeds.
"""

import os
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
from . import etc, hostnames, resolver, trust
from .steps import Steps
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
        self._roots = partial(os.pread, machine.public_roots, 1 << 20, 0)
        self._steps = Steps(tasks)
        jobs.before_start.append(self._steps.retry)  # The job before may have made room.

    def handlers(self) -> Handlers:
        return {wire.Egress: self.egress}

    async def set_hostname(self, hostname: str) -> None:
        socket.sethostname(hostname)
        await self._steps.ensure("/etc/hostname", etc.set_hostname)
        await self._steps.ensure("/etc/hosts", self._write_hosts)

    async def set_hosts(self, hosts: Mapping[str, str]) -> None:
        if hosts:
            await self._steps.require("/etc/hosts", partial(self._write_hosts, hosts))
        else:
            self._hosts = {}
            await self._steps.ensure("/etc/hosts", self._write_hosts)

    async def trust(self, ca: bytes) -> None:
        await self._steps.require("the CA", partial(trust.install, ca, self._roots))
        self._jobs.env["ca"] = await trio.to_thread.run_sync(trust.env) if ca.strip() else {}

    async def egress(self, call: wire.Egress, connection: Connection) -> None:
        if not self._machine.is_init:
            raise Unsupported("a plain service has no gateway")
        check_env(call.env)
        hostnames.check(None, {name.replace("*", "x", 1): ADDRESS for name in call.names})
        is_first = self._names is None
        self._names, self._jobs.env["egress"] = call.names, call.env
        if is_first:
            listen = self._tunnels.add_listener(wire.EGRESS)
            await self._steps.ensure("the gateway's port", partial(listen, ADDRESS, 443))
            await self._steps.ensure("the gateway's resolver", self._open_resolver)
        resolvers = [ADDRESS, *self._machine.resolvers]
        await self._steps.ensure("/etc/resolv.conf", partial(etc.set_resolvers, resolvers))
        await self._steps.ensure("/etc/hosts", self._write_hosts)
        if call.ca:
            await self._steps.ensure("the CA", partial(trust.install, call.ca, self._roots))
            self._jobs.env["ca"] = await trio.to_thread.run_sync(trust.env)

    def _write_hosts(self, hosts: Mapping[str, str] | None = None) -> None:
        hosts = self._hosts if hosts is None else hosts
        pinned = [(name, ADDRESS) for name in self._names or () if "*" not in name]
        etc.set_hosts([*hosts.items(), *pinned])
        self._hosts = hosts

    def _open_resolver(self) -> None:
        sock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((ADDRESS, 53))
        except OSError:
            sock.close()
            raise
        bound = trio.socket.from_stdlib_socket(sock)
        trio.from_thread.run_sync(self._tasks.start, self._resolve, bound)

    async def _resolve(self, sock: trio.socket.SocketType) -> None:
        while True:
            with suppress(OSError):
                query, asker = await sock.recvfrom(512)
                if reply := resolver.answer(query, ADDRESS, self._leads_to_gateway):
                    await sock.sendto(reply, asker)

    def _leads_to_gateway(self, name: str) -> bool:
        """With no other way out, every name does, so that the gateway can say what is missing."""
        return not self._machine.has_nic or any(wire.matches(p, name) for p in self._names or ())
