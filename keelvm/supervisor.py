"""The one process behind a running sandbox. It holds the VMM, the vsock device and the console.

It says on its stdout why a boot failed, or READY. SIGTERM stops the VM in order.
"""

import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec

import vsock_rpc
from vsock_rpc.client.tasks import helpers

from . import options
from .home import records
from .home.folders import Folder
from .home.records import Run
from .orders import READY, Orders
from .vmm import qemu
from .vmm.machine import Machine

BOOT_TIMEOUT = 300
STOP_TIMEOUT = 60
_CONSOLE_LIMIT = 512 << 10  # For each of its two files.
_FATAL = "keelvm: fatal: "


class Supervisor:
    def __init__(self, folder: Folder, orders: Orders) -> None:
        self._folder = folder
        self._orders = orders
        self._failure: str | None = None
        config = orders.config
        disks = list(options.read_only_disks(config))
        arguments = ["quiet", "keelvm.init", f"keelvm.disks={len(disks)}"]
        machine = Machine(config.cpus, config.memory, orders.accel, disks, arguments)
        # The VMM holds the lock too, so that it is free only once nothing can write the disk.
        self._vmm = qemu.launch(machine, keep_open=[orders.lock_fd])
        self._run = Run(vmm_pid=self._vmm.pid, accel=orders.accel)
        records.save(folder.run_file, self._run)

    async def supervise(self) -> None:
        async with helpers() as group:
            group.start_soon(self._boot_then_stop)
            if self._orders.owner_fd is not None:
                group.start_soon(self._die_with, self._orders.owner_fd)
            await _record_console(self._vmm, self._folder)
        self._vmm.wait()
        if not self._run.ready:
            _tell(self._explain().encode())

    async def _boot_then_stop(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            try:
                await self._boot()
            except (vsock_rpc.GuestError, OSError) as error:
                self._failure = str(error)
            else:
                await anext(signals)
                await self._stop()
            self._vmm.kill()

    async def _boot(self) -> None:
        folder = self._folder
        async with vsock_rpc.connect_async(folder.address, timeout=BOOT_TIMEOUT) as guest:
            await guest.configure(hostname="keelvm" if folder.unnamed else folder.name)
        # Only now, so that options which do not boot are not remembered.
        if folder.config() != self._orders.config:
            records.save(folder.config_file, self._orders.config, durable=True)
        self._run.ready = True
        records.save(folder.run_file, self._run)
        _tell(READY)

    async def _stop(self) -> None:
        with anyio.move_on_after(STOP_TIMEOUT), suppress(vsock_rpc.GuestError):
            with suppress(vsock_rpc.GuestLost):  # It may be on its way down already.
                async with vsock_rpc.AsyncGuest(self._folder.address) as guest:
                    await guest.shutdown()
            await anyio.sleep_forever()  # The VMM's end cancels this.
        self._run.forced = True
        records.save(self._folder.run_file, self._run)

    async def _die_with(self, owner: int) -> None:
        await anyio.wait_readable(owner)
        self._vmm.kill()

    def _explain(self) -> str:
        lines = _printable(self._folder.console()).splitlines()
        reasons = [line.partition(_FATAL)[2] for line in lines if _FATAL in line]
        reasons += [line for line in lines if "Kernel panic" in line]
        reasons += [self._failure] if self._failure else []
        reasons += _printable(self._folder.log_file.read_bytes()).splitlines()[-1:]
        reasons.append(f"the VMM ended with code {self._vmm.returncode}")
        tail = ["The console's last lines:", *lines[-15:]] if lines else []
        return "\n  ".join([reasons[0], *tail])


async def _record_console(vmm: subprocess.Popen[bytes], folder: Folder) -> None:
    """Return when the VMM has ended."""
    assert vmm.stdout
    folder.older_console_file.unlink(missing_ok=True)
    folder.console_file.write_bytes(b"")
    while True:
        await anyio.wait_readable(vmm.stdout)
        if not (data := os.read(vmm.stdout.fileno(), 64 << 10)):
            return
        with suppress(OSError):  # A full disk costs the log, and not the VM.
            _append(folder, data)


def _append(folder: Folder, data: bytes) -> None:
    if folder.console_file.stat().st_size > _CONSOLE_LIMIT:
        folder.console_file.replace(folder.older_console_file)
    with open(folder.console_file, "ab") as file:
        file.write(data)


def _printable(data: bytes) -> str:
    """The guest wrote this, and it will end up on someone's terminal."""
    return "".join(c for c in data.decode(errors="replace") if c.isprintable() or c == "\n")


def _tell(message: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(1, message[:4096])


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    orders = msgspec.json.decode(sys.argv[1], type=Orders)
    anyio.run(Supervisor(Folder(Path.cwd()), orders).supervise)


if __name__ == "__main__":
    main()
