"""Starting and stopping sandboxes, safely against other processes that do the same."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

import anyio
import msgspec

from keelvm_build import disks, tools
from vsock_rpc.client.tasks import helpers, in_thread

from . import options as vm_options
from .errors import BootError, SandboxError
from .home import folders, records
from .home.folders import Folder
from .home.records import Config
from .options import VmOptions
from .orders import READY, Orders
from .vmm import accel, machine

T = TypeVar("T")

log = logging.getLogger("keelvm")

_POLL = 0.02


async def boot(folder: Folder, options: VmOptions) -> int:
    """Return the supervisor's pid once the guest is ready. A failure leaves nothing running."""
    tools.find(accel.QEMU)
    folders.sweep()
    lock = folder.claim()
    is_new = False
    supervisor: subprocess.Popen[bytes] | None = None
    try:
        try:
            saved = folder.config()
            is_new = saved is None and not folder.console_file.exists()
            if saved is None and not is_new:
                raise SandboxError(f"{folder.config_file} is missing; the disk is left as it is")
            config, files = await _prepare(options, saved)

            def launch() -> None:
                nonlocal supervisor
                supervisor = _launch(folder, config, files, lock, is_new=is_new)

            await in_thread(launch)
        finally:
            os.close(lock)
        assert supervisor
        await _wait_for_word(supervisor, folder)
        return supervisor.pid
    except BaseException:
        with anyio.CancelScope(shield=True):
            if supervisor:
                assert supervisor.stdout
                supervisor.stdout.close()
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


async def _prepare(options: VmOptions, saved: Config | None) -> tuple[Config, dict[str, str]]:
    async def aside(work: Callable[[], T]) -> T:
        # Safe to abandon: these change only the cache and the store, each by one rename.
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)

    files: dict[str, str] = {}
    done = anyio.Event()

    async def build() -> None:
        files.update(await aside(vm_options.boot_files))
        done.set()

    # First, so that a mistake in the options does not wait for a build.
    config = await aside(partial(vm_options.resolve, options, saved))
    async with helpers() as group:
        group.start_soon(build)
        config.image = config.image or await aside(vm_options.default_image)
        await done.wait()
    return config, files


def _launch(
    folder: Folder, config: Config, files: dict[str, str], lock: int, *, is_new: bool
) -> subprocess.Popen[bytes]:
    chosen = _choose_accel(config.accel)
    vm_options.furnish(folder, config, files)
    if is_new:
        disks.empty_root(folder.path / machine.ROOT_DISK, config.disk_size)
        records.save(folder.config_file, config, durable=True)
    with ExitStack() as stack:
        owner = os.pidfd_open(os.getpid()) if folder.unnamed else None
        if owner is not None:
            stack.callback(os.close, owner)
        orders = msgspec.json.encode(Orders(config, chosen, lock, owner)).decode()
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "keelvm.supervisor", orders],
            cwd=folder.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(open(folder.log_file, "wb")),
            pass_fds=[lock] if owner is None else [lock, owner],
            start_new_session=True,
        )
    threading.Thread(target=supervisor.wait, daemon=True).start()  # Or it would stay a zombie.
    records.save(folder.pid_file, supervisor.pid)
    return supervisor


def _choose_accel(asked: str) -> str:
    problem = None if asked == "tcg" else accel.kvm_problem()
    if problem and asked == "kvm":
        raise SandboxError(f"KVM cannot be used: {problem}")
    if problem:
        log.warning("using emulation, which is slower than KVM: %s", problem)
    return "tcg" if problem or asked == "tcg" else "kvm"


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
