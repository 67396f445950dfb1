"""The calls about the guest as a whole."""

import os
import re

import trio

from vsock_rpc.disk.staging import in_own_process
from vsock_rpc.wire import system as wire
from vsock_rpc.wire.errors import Unsupported
from vsock_rpc.wire.system import Info, Mount, Usage

from ..jobs.launch import check_env
from ..jobs.table import JobTable
from ..linux import accounts
from ..linux.fds import read_file
from ..machine import Machine, memory, new_boot_id, uptime
from ..network import hostnames
from ..network.service import NetworkService
from ..rpc.connection import Connection
from ..rpc.owners import Owners
from ..rpc.server import Handlers
from . import identity, saving
from .harnesses import HarnessService


class SystemService:
    def __init__(
        self,
        machine: Machine,
        jobs: JobTable,
        owners: Owners,
        harnesses: HarnessService,
        network: NetworkService,
    ) -> None:
        self._harnesses = harnesses
        self._machine = machine
        self._jobs = jobs
        self._owners = owners
        self._network = network
        self.stopping = trio.Event()
        self.stop_grace = wire.Shutdown().grace

    def handlers(self) -> Handlers:
        return {
            wire.Ping: self.ping,
            wire.Leave: self.leave,
            wire.GetInfo: self.info,
            wire.Configure: self.configure,
            wire.SetUser: self.set_user,
            wire.Sync: self.sync,
            wire.Freeze: self.freeze,
            wire.Shutdown: self.shutdown,
        }

    async def ping(self, call: wire.Ping, connection: Connection) -> None:
        self._owners.add_connection(call.owner, connection)
        self._jobs.release(call.owner, call.release)

    async def leave(self, call: wire.Leave, connection: Connection) -> None:
        await self._owners.clean_up(call.owner)

    async def info(self, call: wire.GetInfo, connection: Connection) -> Info:
        return await trio.to_thread.run_sync(_describe, self._machine)

    async def configure(self, call: wire.Configure, connection: Connection) -> None:
        names = call.hostname is not None or call.hosts is not None
        needs_init = names or call.entropy or call.clock_ns is not None or call.ca is not None
        if needs_init and not self._machine.is_init:
            raise Unsupported("a plain service sets only the environment of its jobs")
        check_env(call.env or {})
        self._harnesses.check_env(call.harness_env)
        hostnames.check(call.hostname, call.hosts or {})
        if call.clock_ns is not None:
            identity.set_clock(call.clock_ns)
        if call.entropy:
            identity.reseed(call.entropy)
            if self._machine.cgroups:
                self._machine.cgroups.thaw()
        if call.forked:
            await self._reset_after_fork()
        if call.env is not None:
            self._jobs.env["configured"] = call.env
        if call.hostname is not None:
            await self._network.set_hostname(call.hostname)
        try:
            try:
                if call.hosts is not None:
                    await self._network.set_hosts(call.hosts)
            finally:  # A failure is reported once the other steps are done.
                if call.ca is not None:
                    await self._network.trust(call.ca, call.ca_variables)
        finally:
            self._harnesses.set_env(call.harness_env)
            self._harnesses.start()
            self._machine.record_step("configured")

    async def set_user(self, call: wire.SetUser, connection: Connection) -> None:
        await trio.to_thread.run_sync(accounts.set_default_user, call.user)

    async def sync(self, call: wire.Sync, connection: Connection) -> None:
        if self._machine.is_init:
            await trio.to_thread.run_sync(os.sync)
            if call.untouched is not None:
                await trio.to_thread.run_sync(saving.shrink, call.untouched)
            if call.preload:
                await trio.to_thread.run_sync(saving.preload, call.preload)

    async def freeze(self, call: wire.Freeze, connection: Connection) -> None:
        if not self._machine.cgroups:
            raise Unsupported("a plain service cannot freeze its jobs")
        await self._machine.cgroups.freeze()

    async def _reset_after_fork(self) -> None:
        """This VM is a copy from a snapshot, which the original's clients will never reach."""
        self._machine.boot = new_boot_id()
        await self._jobs.detach_all()
        await self._owners.clean_up_absent()

    async def shutdown(self, call: wire.Shutdown, connection: Connection) -> None:
        self.stop_grace = call.grace
        self.stopping.set()


def _describe(machine: Machine) -> Info:
    disk = os.statvfs("/")
    mounts, proc = in_own_process("mounts")
    user, nice, system, _, _, irq, softirq = map(int, read_file("/proc/stat").split(None, 8)[1:8])
    return Info(
        boot=machine.boot,
        capabilities=machine.capabilities,
        hostname=os.fsencode(os.uname().nodename).decode(errors="replace"),
        kernel=os.uname().release,
        pid=os.getpid(),
        uptime=uptime(),
        cpus=len(os.sched_getaffinity(0)),
        cpu_time=(user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK"),
        load=os.getloadavg(),
        memory=Usage(*memory()),
        disk=Usage(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize),
        mounts=[_mount(line) for line in read_file(mounts, dir_fd=proc).splitlines()],
        harnesses={spec.name: spec.mount_point for spec in machine.harnesses},
        timeline=dict(machine.timeline),
    )


def _mount(line: bytes) -> Mount:
    source, path, kind, options = (
        re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), field)
        for field in line.split(b" ")[:4]
    )
    return Mount(path, source, kind.decode(errors="replace"), b"ro" in options.split(b","))
