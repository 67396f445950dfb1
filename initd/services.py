"""The services, wired together. The same for PID 1 and for a plain service."""

import signal
import socket

import trio

from vsock_rpc.wire.base import VERSION, Hello

from . import linux
from .files.service import FileService
from .jobs.children import Children
from .jobs.service import JobService
from .jobs.table import JobTable
from .ledger import Ledger
from .machine import Machine
from .owners import Owners
from .server import Server
from .system import SystemService
from .tasks import Tasks
from .tunnels import TunnelService

# How long a shutdown waits for what a KILL should have ended.
_KILL_WAIT = 5.0
# Readers get this long to collect the outcomes of the jobs that a shutdown ended.
_LAST_REPLIES = 0.1


async def serve(machine: Machine, listener: socket.socket) -> None:
    """Serve until told to stop, then end all jobs."""
    linux.reuse_large_buffers()
    async with trio.open_nursery() as nursery:
        tasks, ledger, children = Tasks(nursery), Ledger(), Children()
        owners = Owners(tasks, machine.owner_grace)
        jobs = JobTable(tasks, ledger, children, machine.new_group)
        system = SystemService(machine, jobs, owners)
        handlers = {
            **system.handlers(),
            **JobService(jobs, owners).handlers(),
            **FileService(ledger, owners).handlers(),
            **TunnelService(owners).handlers(),
        }
        server = Server(tasks, ledger, Hello(VERSION, machine.boot, machine.capabilities), handlers)
        await nursery.start(_handle_signals, children, system.stopping)
        nursery.start_soon(server.accept_forever, listener)
        machine.mark("listening")

        await system.stopping.wait()
        with trio.move_on_after(system.stop_grace + _KILL_WAIT):
            await jobs.close(system.stop_grace)
        await trio.sleep(_LAST_REPLIES)
        nursery.cancel_scope.cancel()


async def _handle_signals(
    children: Children, stopping: trio.Event, *, task_status: trio.TaskStatus[None]
) -> None:
    # INT is also how the kernel passes on Ctrl-Alt-Del.
    with trio.open_signal_receiver(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        async for number in signals:
            if number == signal.SIGCHLD:
                children.reap()
            else:
                stopping.set()
