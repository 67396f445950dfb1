"""The services, wired together. The same for PID 1 and for a plain service."""

import signal
import socket
from functools import partial

import trio

from vsock_rpc.wire.system import Idle

from . import threads
from .files import service as files
from .jobs import launch
from .jobs.children import Children
from .jobs.journal import Journal
from .jobs.service import JobService
from .jobs.table import JobTable
from .linux import syscalls
from .machine import Machine
from .network.service import NetworkService
from .network.tunnels import TunnelService
from .rpc.activity import Activity
from .rpc.ledger import Ledger
from .rpc.owners import Owners
from .rpc.server import Handlers, Server, trim_heap
from .system.harnesses import HarnessService
from .system.service import SystemService
from .tasks import Tasks

# How long a shutdown waits for what a KILL should have ended.
_KILL_WAIT = 5.0
# Readers get this long to collect the outcomes of the jobs that a shutdown ended.
_FINAL_REPLIES_WAIT = 0.1
_SIGNALS = (signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM, signal.SIGINT)
_SI_KERNEL = 0x80  # A code that no process can send.


async def serve(machine: Machine, listener: socket.socket) -> None:
    """Serve until told to stop, then end all jobs."""
    syscalls.reuse_large_buffers()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # Every later thread inherits this.
    async with threads.taking_turns(), trio.open_nursery() as nursery:
        tasks, ledger, children = Tasks(nursery), Ledger(), Children()
        activity = Activity()
        owners = Owners(tasks, machine.owner_grace)
        folders = [folder for spec in machine.harnesses for folder in spec.search_path]
        env = launch.base_env(machine.image_env, folders)
        new_group = partial(machine.new_group, machine.sealed)
        journal = Journal(is_wanted=machine.hold)  # Otherwise no supervisor is there to read it.
        jobs = JobTable(tasks, ledger, children, activity, new_group, env, journal)
        harnesses = HarnessService(tasks, jobs, machine.harnesses)
        tunnels = TunnelService(owners)
        network = NetworkService(machine, tasks, jobs, tunnels)
        system = SystemService(machine, jobs, owners, harnesses, network)
        handlers: Handlers = {
            Idle: activity.wait_idle,
            **system.handlers(),
            **harnesses.handlers(),
            **JobService(jobs, owners).handlers(),
            **files.handlers(ledger, owners, machine.layers),
            **tunnels.handlers(),
            **network.handlers(),
        }
        server = Server(tasks, ledger, machine.hello, activity, handlers)
        # In a thread, so that the end of a short job does not wake the loop.
        handle_signal = partial(_handle_signal, children, machine.sealed, system.stopping)
        tasks.repeat_in_thread(lambda: signal.sigwaitinfo(_SIGNALS), handle_signal)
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


async def _handle_signal(
    children: Children, sealed: bool, stopping: trio.Event, info: signal.struct_siginfo
) -> None:
    number, from_kernel = info.si_signo, info.si_code == _SI_KERNEL
    if number == signal.SIGCHLD:
        children.reap()
    elif number == signal.SIGALRM and from_kernel:
        trim_heap()
    # No job may stop a sealed PID 1. The kernel's own SIGINT is Ctrl-Alt-Del.
    elif number != signal.SIGALRM and (not sealed or (number == signal.SIGINT and from_kernel)):
        threads.soon(stopping.set)


async def _await_exit(pidfd: int, stopping: trio.Event) -> None:
    await trio.lowlevel.wait_readable(pidfd)
    stopping.set()
