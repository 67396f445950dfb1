"""A VM's life: its boot or restore, the requests that it gets, and its end."""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.abc import ByteStream, SocketListener
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import structs

import vsock_rpc
from keelvm_build.host.tools import BuildError
from vsock_rpc.internal import helper_tasks, in_thread

from ..errors import SandboxError
from ..home import records, snapshots
from ..home.folders import Folder
from ..home.records import Rule, Run
from ..orders import DONE, READY, ChangeRules, Expire, Extend, Order, Orders, Save
from ..vmm.choice import DRIVERS
from . import console, gate
from .lifespan import Lifespan
from .saving import Saver

if TYPE_CHECKING:
    from .egress import Egress

BOOT_TIMEOUT = 300
STOP_TIMEOUT = 60
_DIAL_INTERVAL = 15
_MAX_ORDER = 64 << 20

_FAILURES = (vsock_rpc.GuestError, SandboxError, BuildError, OSError)


class Supervisor:
    def __init__(self, folder: Folder, orders: Orders) -> None:
        self._folder = folder
        self._orders = orders
        self._failure: str | None = None
        self._booted = False
        self._egress: Egress | None = None
        self._listening = anyio.Event()
        self._turn = anyio.Lock()
        saved = folder.paused if folder.paused.exists() else None
        self._saved = snapshots.read(saved) if saved else None
        machine = orders.machine
        # The VMM holds the lock too, so that it is free only once nothing can write the disk.
        self._vmm = DRIVERS[machine.vmm](machine, [orders.lock_fd], saved)
        self._process = self._vmm.process
        self._run = Run(vmm=machine.vmm, vmm_pid=self._process.pid, accel=machine.accel)
        self._note()

    async def supervise(self) -> None:
        async with helper_tasks() as group:
            group.start_soon(self._boot_then_stop)
            if self._orders.owner_fd is not None:
                group.start_soon(self._die_with, self._orders.owner_fd)
            await console.record(self._process, self._folder, self._listening)
            if not self._booted and not self._failure:
                await anyio.sleep(0.1)  # Its last answer may be on its way still.
        code = self._process.wait()
        if not self._booted:
            _tell(console.explain(self._folder, self._failure, code).encode())

    async def _boot_then_stop(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            try:
                control = await anyio.create_unix_listener(self._folder.control_socket.name)
                await self._boot()
            except _FAILURES as error:
                self._failure = str(error)
                await anyio.sleep(0.1)  # A VMM that is ending is left to say why.
            else:
                await self._serve_until_the_end(control, signals)
            self._process.kill()

    async def _serve_until_the_end(
        self, control: SocketListener, signals: AsyncIterator[int]
    ) -> None:
        def end(reason: str) -> None:
            if self._run.stopping is None:
                # From now on, whoever would join it waits for its end and starts it again.
                self._run.ready, self._run.stopping = False, reason
                ending.set()
                with suppress(OSError):
                    self._note()

        async def on_signal() -> None:
            await anext(signals)
            end("")

        ending = anyio.Event()
        async with helper_tasks() as group:
            group.start_soon(control.serve, self._answer)
            group.start_soon(on_signal)
            if self._orders.online and self._orders.configure:
                group.start_soon(self._lifespan.watch, end)
            await ending.wait()
            async with self._turn:
                if self._run.stopping and self._lifespan.pauses:
                    with suppress(*_FAILURES):
                        await self._save(Save(None))
                        return
                await self._stop()

    async def _boot(self) -> None:
        folder, orders = self._folder, self._orders
        await self._vmm.start()
        # A restored guest that has had a gateway still leads its connections here.
        wanted = orders.config.allow or orders.secrets or (self._saved and folder.ca_file.exists())
        if wanted and orders.configure and orders.online:
            self._make_egress()
        if self._saved:
            # Before the guest can write: from then on, that memory no longer fits the disk.
            await in_thread(partial(snapshots.remove, folder.paused))
            await self._vmm.thaw()
        else:
            await self._wait_for_boot()
        async with gate.past() as guest:
            if orders.configure:
                forked = bool(self._saved and self._saved.forked)
                named = forked or not self._saved  # A resumed guest keeps the name that it had.
                if self._egress:
                    try:
                        await self._egress.join(guest)
                    except OSError as error:  # A full disk or a taken port must not cost the guest.
                        console.add(folder, f"the gateway is not set up: {error}")
                await guest.configure(
                    hostname=folder.hostname if named else None,
                    harness_env=orders.harness_env,
                    forked=forked,
                )
        # Only now, so that options which do not boot are not remembered.
        if folder.config() != orders.config:
            records.save(folder.config_file, orders.config, durable=True)
        gate.open_up()
        self._lifespan = Lifespan(orders.config)
        self._run.ends_at = self._lifespan.ends_at
        self._run.ready = orders.configure  # No one else may join a guest that is not.
        self._note()
        self._booted = True
        _tell(READY)

    async def _wait_for_boot(self) -> None:
        """A repair of the disk takes as long as it takes, and the time starts again after it."""
        deadline = anyio.current_time() + BOOT_TIMEOUT
        while anyio.current_time() < deadline:
            # The guest's word saves it from being dialled all the time, but may come garbled.
            with anyio.move_on_after(_DIAL_INTERVAL):
                await self._listening.wait()
                return
            with suppress(vsock_rpc.GuestLost):
                async with vsock_rpc.connect_async(gate.PRIVATE, timeout=0.1):
                    return
            if console.is_repairing(self._folder):
                deadline = anyio.current_time() + BOOT_TIMEOUT
        raise vsock_rpc.GuestLost(f"the guest did not listen within {BOOT_TIMEOUT} s")

    def _make_egress(self) -> "Egress":
        from .egress import Egress

        self._egress = self._egress or Egress(self._folder, self._orders)
        return self._egress

    async def _answer(self, stream: ByteStream) -> None:
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
            async with stream:
                line = await BufferedByteReceiveStream(stream).receive_until(b"\n", _MAX_ORDER)
                try:
                    order: Order = msgspec.json.decode(line, type=Order)
                except msgspec.DecodeError:
                    await stream.send(b"it was started by an older keelvm")
                    return
                # More time must not wait behind a snapshot, until the time is up.
                async with nullcontext() if isinstance(order, Extend | Expire) else self._turn:
                    try:
                        await self._carry_out(order)
                    except (*_FAILURES, ImportError) as error:
                        await stream.send(str(error).encode(errors="replace"))
                        return
                    try:
                        await stream.send(DONE)
                    finally:
                        if order == Save(None):
                            self._process.kill()
                            await stream.aclose()
                            await anyio.sleep_forever()  # The VMM's end cancels this.

    async def _carry_out(self, order: Order) -> None:
        if isinstance(order, Save):
            await self._save(order)
        elif isinstance(order, ChangeRules):
            await self._change_rules(order)
        elif self._run.stopping is not None:
            raise SandboxError("it is stopping")
        else:
            self._lifespan.change(order)
            self._run.ends_at = self._lifespan.ends_at
            self._note()

    async def _save(self, order: Save) -> None:
        saver = Saver(self._folder, self._orders, self._vmm, self._set_saving)
        if self._egress:
            await self._egress.stop()
        try:
            await (saver.snapshot(Path(os.fsdecode(order.into))) if order.into else saver.pause())
        finally:
            if self._egress and not self._folder.paused.exists():
                self._egress.start()

    async def _change_rules(self, order: ChangeRules) -> None:
        from ..config import rules

        def adopt(allow: list[Rule]) -> None:
            config = structs.replace(self._orders.config, allow=allow)
            records.save(self._folder.config_file, config, durable=True)
            self._orders.config = config
            if self._orders.online:
                self._make_egress().set_rules(allow)

        before = self._orders.config.allow
        # Our side first, so that a guest cannot keep a name by not answering.
        adopt(rules.changed(before, order.add, order.remove))
        if self._egress:
            try:
                async with gate.past() as guest:
                    await self._egress.join(guest)
            except _FAILURES:
                adopt(rules.changed(before, [], order.remove))
                raise

    async def _stop(self) -> None:
        with anyio.move_on_after(STOP_TIMEOUT), suppress(vsock_rpc.GuestError):
            with suppress(vsock_rpc.GuestLost):  # It may be on its way down already.
                async with vsock_rpc.AsyncGuest(gate.PRIVATE) as guest:
                    await guest.shutdown()
            await anyio.sleep_forever()  # The VMM's end cancels this.
        self._run.forced = True
        self._note()

    async def _die_with(self, owner: int) -> None:
        await anyio.wait_readable(owner)
        self._process.kill()

    def _set_saving(self, saving: bool) -> None:
        self._run.saving = saving
        self._note()

    def _note(self) -> None:
        records.save(self._folder.run_file, self._run)


def _tell(message: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(1, message[:4096])
