"""Running and ending supervisors, safely against other processes that do the same."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import msgspec
from msgspec import structs

from vsock_rpc.internal import Address, in_thread

from . import home
from .errors import BootError, NotRunning, SandboxError
from .home import folders, records, store
from .home.folders import Folder
from .orders import DONE, READY, Order, Orders, Save
from .vmm import firecracker

log = logging.getLogger("keelvm")

_POLL = 0.02


async def boot(folder: Folder, prepare: Callable[[], Awaitable[Orders]]) -> int:
    """Return the supervisor's pid once the guest is ready. A failure leaves nothing running.

    `prepare` fills the folder, which no one else can use meanwhile.
    """
    folders.sweep()
    lock = folder.claim()
    is_new = resuming = False
    supervisor: subprocess.Popen[bytes] | None = None
    try:
        with ExitStack() as held:
            held.callback(os.close, lock)
            is_new = folder.is_new()
            if not is_new and not folder.config():
                raise SandboxError(f"{folder.config_file} is missing; the disk is left as it is")
            held.enter_context(store.shared())
            orders = structs.replace(await prepare(), lock_fd=lock)
            resuming = not is_new and folder.paused.exists()

            def launch() -> None:
                nonlocal supervisor
                supervisor = _launch(folder, orders)

            await in_thread(launch)
        assert supervisor
        await _wait_for_word(supervisor, folder)
        return supervisor.pid
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            if supervisor:
                assert supervisor.stdout
                supervisor.stdout.close()
            # An interrupted resume goes on, since its memory may be nowhere else by now.
            if supervisor and (not resuming or isinstance(error, BootError)):
                await stop(folder, force=True, only=supervisor.pid)
            if is_new:
                with suppress(SandboxError):  # Someone else has started it meanwhile.
                    folder.remove()
        raise


async def wait_until_ready(folder: Folder) -> bool:
    """For a boot that someone else began. False if the sandbox is not running."""
    while folder.in_use():
        if (run := folder.run()) and run.ready:
            return True
        await anyio.sleep(_POLL)
    return False


async def require_running(folder: Folder) -> None:
    if not await wait_until_ready(folder):
        raise NotRunning(folder.why_not_running())


async def stop(folder: Folder, *, force: bool, only: int | None = None) -> None:
    """Return once the VM has gone. With `only`, leave alone any other supervisor's boot."""
    signalled = None
    while folder.in_use():
        pid = folder.supervisor()
        if (only or signalled) not in (None, pid):
            return
        if pid and not signalled:
            with suppress(ProcessLookupError):
                # The VMM cannot outlive its supervisor.
                os.kill(pid, signal.SIGKILL if force else signal.SIGTERM)
            signalled = pid
        await anyio.sleep(_POLL)
    if signalled and (run := folder.run()) and run.forced:
        log.warning("%s did not shut down in time, and was killed", folder.name)


async def save(folder: Folder, into: Path | None) -> None:
    """Fill `into` with a snapshot or, with None, pause the sandbox."""
    supervisor = folder.supervisor()
    await order(folder, Save(os.fsencode(into) if into else None), "could not be saved")
    while not into and folder.in_use() and folder.supervisor() == supervisor:  # noqa: ASYNC110
        await anyio.sleep(_POLL)


async def order(folder: Folder, message: Order, failure: str) -> None:
    try:
        with Address("unix", str(folder.control_socket)).endpoint() as path:
            stream = await anyio.connect_unix(str(path))
        async with stream:
            await stream.send(msgspec.json.encode(message) + b"\n")
            answer = b"".join([piece async for piece in stream])
    except (OSError, anyio.BrokenResourceError):
        answer = b""
    if answer != DONE:
        reason = answer.decode(errors="replace") or "it has stopped"
        raise SandboxError(f"sandbox {folder.name!r} {failure}: {reason}")


def _launch(folder: Folder, orders: Orders) -> subprocess.Popen[bytes]:
    with ExitStack() as stack:
        if folder.unnamed:
            orders.owner_fd = os.pidfd_open(os.getpid())
            stack.callback(os.close, orders.owner_fd)
        letter = stack.enter_context(open(os.memfd_create("keelvm-orders"), "w+b"))
        letter.write(msgspec.json.encode(orders))
        letter.seek(0)
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "keelvm.supervisor"],
            cwd=folder.path,
            stdin=letter,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(open(folder.log_file, "wb")),
            pass_fds=[fd for fd in (orders.lock_fd, orders.owner_fd) if fd is not None],
            env=_environment(orders),
            start_new_session=True,
        )
    threading.Thread(target=supervisor.wait, daemon=True).start()  # Or it would stay a zombie.
    records.save(folder.pid_file, supervisor.pid)
    return supervisor


def _environment(orders: Orders) -> dict[str, str]:
    """The supervisor has another working folder, and its VMM must inherit no secret."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name not in orders.config.secrets and value.strip() not in orders.secrets.values()
    }
    settings["KEELVM_HOME"] = str(home.root())
    if orders.machine.vmm == "firecracker" and (program := firecracker.program()):
        settings["KEELVM_FIRECRACKER"] = program
    return settings


async def _wait_for_word(supervisor: subprocess.Popen[bytes], folder: Folder) -> None:
    assert supervisor.stdout
    with supervisor.stdout as pipe:
        await anyio.wait_readable(pipe)
        word = os.read(pipe.fileno(), 4096)
    if word != READY:
        with suppress(OSError):
            word = word or folder.log_file.read_bytes()[-2000:].strip()
        reason = word.decode(errors="replace") or "its supervisor was killed"
        raise BootError(f"the sandbox did not boot: {reason}")
