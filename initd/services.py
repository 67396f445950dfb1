"""The services, wired together. The same for PID 1 and for a plain service."""

import signal
import socket

import trio

from vsock_rpc.wire.system import Idle

from .files.service import FileService
from .jobs import launch
from .jobs.children import Children
from .jobs.service import JobService
from .jobs.table import JobTable
from .linux import syscalls
from .machine import Machine
from .network.service import NetworkService
from .network.tunnels import TunnelService
from .rpc.activity import Activity
from .rpc.ledger import Ledger
from .rpc.owners import Owners
from .rpc.server import Handlers, Server
from .system.harnesses import HarnessService
from .system.service import SystemService
from .tasks import Tasks

# How long a shutdown waits for what a KILL should have ended.
_KILL_WAIT = 5.0
# Readers get this long to collect the outcomes of the jobs that a shutdown ended.
_FINAL_REPLIES_WAIT = 0.1
_SI_KERNEL = 0x80


async def serve(machine: Machine, listener: socket.socket) -> None:
    """Serve until told to stop, then end all jobs."""
    syscalls.reuse_large_buffers()
    async with trio.open_nursery() as nursery:
        tasks, ledger, children = Tasks(nursery), Ledger(), Children()
        activity = Activity()
        owners = Owners(tasks, machine.owner_grace)
        folders = [folder for spec in machine.harnesses for folder in spec.search_path]
        env = launch.base_env(machine.image_env, folders)
        jobs = JobTable(tasks, ledger, children, activity, machine.new_group, env)
        harnesses = HarnessService(tasks, jobs, machine.harnesses)
        tunnels = TunnelService(owners)
        network = NetworkService(machine, tasks, jobs, tunnels)
        system = SystemService(machine, jobs, owners, harnesses, network)
        handlers: Handlers = {
            Idle: activity.wait_idle,
            **system.handlers(),
            **harnesses.handlers(),
            **JobService(jobs, owners).handlers(),
            **FileService(ledger, owners).handlers(),
            **tunnels.handlers(),
            **network.handlers(),
        }
        server = Server(tasks, ledger, machine.hello, activity, handlers)
        # No job may stop a sealed PID 1. The kernel drops a signal that PID 1 has no handler for.
        stop_signals = () if machine.sealed else (signal.SIGTERM, signal.SIGINT)
        await nursery.start(_handle_signals, children, stop_signals, system.stopping)
        if machine.sealed:
            nursery.start_soon(_await_ctrl_alt_del, system.stopping)
        if machine.guest_init is not None:
            nursery.start_soon(_await_exit, machine.guest_init, system.stopping)
        if machine.expects_egress:
            await network.route.prepare()
            machine.record_step("egress")
        if not machine.hold:
            harnesses.start()
        nursery.start_soon(server.accept_forever, listener)
        machine.record_step("listening")

        await system.stopping.wait()
        harnesses.stop()
        with trio.move_on_after(system.stop_grace + _KILL_WAIT):
            await jobs.close(system.stop_grace)
        await trio.sleep(_FINAL_REPLIES_WAIT)
        nursery.cancel_scope.cancel()


async def _handle_signals(
    children: Children,
    stop_signals: tuple[int, ...],
    stopping: trio.Event,
    *,
    task_status: trio.TaskStatus[None],
) -> None:
    with trio.open_signal_receiver(signal.SIGCHLD, *stop_signals) as signals:
        task_status.started()
        async for number in signals:
            if number == signal.SIGCHLD:
                children.reap()
            else:
                stopping.set()


async def _await_exit(pidfd: int, stopping: trio.Event) -> None:
    await trio.lowlevel.wait_readable(pidfd)
    stopping.set()


async def _await_ctrl_alt_del(stopping: trio.Event) -> None:
    """The kernel passes it on as a SIGINT, with a code that no process can send."""

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGINT]).si_code != _SI_KERNEL:
            pass

    await trio.to_thread.run_sync(wait, abandon_on_cancel=True)
    stopping.set()
