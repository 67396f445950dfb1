"""A VM's life: its boot or restore, the requests that it gets, and its end."""

import gc
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import anyio
import msgspec
from anyio.abc import ByteStream, SocketListener
from anyio.streams.buffered import BufferedByteReceiveStream
from msgspec import structs

import vsock_rpc
from vsock_rpc.internal import helper_tasks

from ... import history
from ...config import mounts
from ...errors import SandboxError
from ...home import logfiles, records, snapshots
from ...home.folders import Folder
from ...home.records import RunState, Waking
from ...vmm import virtiofs
from ...vmm.choice import DRIVERS
from ...vmm.machine import VmmError
from ..protocol import (
    DONE,
    READY,
    VERSION,
    VISIT_TERM,
    Assign,
    ChangeRules,
    ControlRequest,
    GatewayRequest,
    Launch,
    NextRefusal,
    ReadLease,
    Save,
    Update,
    UpdateLog,
)
from . import booting, console, endpoint, following
from .lifespan import Lifespan
from .saving import CannotContinue, Saver, insist
from .settings import FAILURES, Settings
from .space import SpaceCheck

STOP_TIMEOUT = 60
_MAX_REQUEST = 64 << 20


async def main() -> None:
    """Run the `Launch` that is on stdin, in the working folder, until the VM has ended."""
    gc.enable()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return  # Our starter has failed, or was killed.
    try:
        supervisor = Supervisor(msgspec.json.decode(line, type=Launch))
    except FAILURES as error:
        _report(str(error).encode(errors="replace"))
        return
    await supervisor.supervise()


class Supervisor:
    def __init__(self, launch: Launch) -> None:
        folder = Folder(Path(), launch.name)
        self._lifespan = Lifespan()
        self._launch = launch
        self._failure: str | None = None
        self._booted = False
        self._jobs = following.Jobs(folder, lambda: launch.secrets.values())
        self._listening = anyio.Event()
        self._exclusive = anyio.Lock()  # Held to save the VM, change its rules or stop it.
        saved = folder.paused if folder.paused.exists() else None
        self._saved = snapshots.read(saved) if saved else None
        self._space = SpaceCheck(folder)
        if launch.purpose != "visit":
            logfiles.clear(folder.console_file)
        machine = launch.machine
        with ExitStack() as ours:
            served = [ours.enter_context(virtiofs.serve(c)).fileno() for c in launch.folder_servers]
            # The VMM holds the lock too, so that it is free only once nothing can write the disk.
            self._vmm = DRIVERS[machine.vmm](machine, [launch.lock_fd], saved, served)
        self._process = self._vmm.process
        self._run = RunState(
            vmm=machine.vmm, vmm_pid=self._process.pid, accel=machine.accel, protocol=VERSION
        )
        self._run.visitor = launch.visitor
        self._settings = Settings(launch, self._run, self._lifespan)
        self._save_run_state()

    @property
    def _folder(self) -> Folder:
        return self._settings.folder

    async def supervise(self) -> None:
        async with helper_tasks() as group:
            group.start_soon(self._boot_then_stop)
            if self._launch.owner_fd is not None:
                group.start_soon(self._die_with, self._launch.owner_fd)
            watched = {
                console.LISTENING: self._listening.set,
                console.IO_ERROR: self._space.on_io_error,
            }
            await console.record(self._process, self._folder, watched)
            if not self._booted and not self._failure:
                await anyio.sleep(0.1)  # Its last answer may be on its way still.
        code = self._process.wait()
        if not self._booted:
            _report(console.explain(self._folder, self._failure, code).encode())
        elif self._launch.purpose in ("use", "stop"):
            event = "paused" if self._folder.paused.exists() else history.STOPPED
            history.add_event(self._folder, ": ".join(filter(None, (event, self._run.stopping))))

    async def _boot_then_stop(self) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            try:
                control = await anyio.create_unix_listener(self._folder.control_socket.name)
                await self._boot()
            except FAILURES as error:
                self._failure = str(error)
                if not isinstance(error, vsock_rpc.GuestLost | VmmError):
                    await self._pause_again()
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
                    self._save_run_state()

        async def on_signal() -> None:
            await anext(signals)
            end("")

        ending = anyio.Event()
        async with helper_tasks() as group:
            group.start_soon(control.serve, self._answer)
            group.start_soon(on_signal)
            if self._launch.purpose == "use":
                group.start_soon(self._lifespan.watch, end)
                group.start_soon(self._settings.refusals.follow)
                group.start_soon(self._jobs.follow)
                group.start_soon(self._lifespan.watch_lease, self._folder, end)
            elif self._launch.purpose == "visit":
                self._lifespan.begin(
                    structs.replace(self._launch.config, idle_timeout=None), VISIT_TERM
                )
                group.start_soon(self._lifespan.watch, lambda _: end(""))
            elif self._launch.purpose == "stop":
                end("")
            await ending.wait()
            async with self._exclusive:
                was_paused = self._launch.purpose == "visit" and self._saved
                if was_paused or (self._run.stopping and self._lifespan.pauses):
                    with suppress(*FAILURES):
                        await self._save(Save(None))
                        return
                await self._stop()

    async def _boot(self) -> None:
        folder, launch = self._folder, self._launch
        is_in_use = launch.purpose == "use" and not launch.on_hold
        lifetime, picked = launch.config.lifetime, []
        if self._saved and (waking := self._saved.wakes):  # No one has seen it stop.
            picked, self._run.origin = waking.ports, waking.origin
            if lifetime == self._saved.config.lifetime:
                lifetime = waking.lifetime
        if is_in_use:
            self._run.ports = await self._settings.ports.publish(launch.config.ports, picked)
        await self._vmm.start()
        # A restored guest that has had a gateway still leads its connections here.
        wanted = launch.config.has_gateway or (self._saved and folder.ca_file.exists())
        if wanted and launch.purpose == "use":
            self._settings.make_egress()
        if self._saved:
            await booting.run_restored(folder, self._vmm)
        else:
            await booting.wait_for_boot(folder, self._listening)
        async with endpoint.connect_directly() as guest:
            if self._settings.egress:
                try:
                    await self._settings.egress.join(guest)
                except OSError as error:  # A full disk or a taken port must not cost the guest.
                    console.add(folder, f"the gateway is not set up: {error}")
            await booting.set_up(guest, folder, launch, self._saved)
        if launch.purpose != "visit":
            self._remember_options()
            folder.renew_lease()  # A term begins once its owner can use it.
        endpoint.admit_clients()
        if is_in_use:
            self._lifespan.begin(launch.config, lifetime)
        self._run.ends_at = self._lifespan.ends_at
        self._run.ready = launch.purpose == "use"  # No one else may join any other guest.
        self._save_run_state()
        self._booted = True
        _report(READY)

    def _remember_options(self) -> None:
        """Called once the options are known to work, so that those that do not are forgotten."""
        if self._folder.config() != self._launch.config:
            records.save(self._folder.config_file, self._launch.config, durable=True)

    async def _pause_again(self) -> None:
        """After a resume has failed late, when this VMM has the only copy of the memory."""
        if self._saved and not self._saved.forked and not self._folder.paused.exists():
            with suppress(*FAILURES):
                await self._save(Save(None))

    async def _answer(self, stream: ByteStream) -> None:
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
            async with stream:
                line = await BufferedByteReceiveStream(stream).receive_until(b"\n", _MAX_REQUEST)
                request: ControlRequest = msgspec.json.decode(line, type=ControlRequest)
                # A request for more time must not wait behind a snapshot while the time runs out.
                is_exclusive = isinstance(request, Save | ChangeRules | Update | Assign)
                async with self._exclusive if is_exclusive else nullcontext():
                    try:
                        result = await self._handle(request)
                    except (*FAILURES, ImportError) as error:
                        try:
                            await stream.send(str(error).encode(errors="replace"))
                        finally:
                            if isinstance(error, CannotContinue):
                                self._process.kill()
                        return
                    try:
                        await stream.send(DONE + msgspec.json.encode(result))
                    finally:
                        if request == Save(None):
                            self._process.kill()
                            await stream.aclose()
                            await anyio.sleep_forever()  # The VMM's end cancels this.

    async def _handle(self, request: ControlRequest) -> object:
        if isinstance(request, GatewayRequest):
            # Someone may ask for refusals before it has any rule.
            if isinstance(request, NextRefusal) and not self._settings.egress:
                async with self._exclusive:
                    await self._settings.change_rules(ChangeRules([], []))
            # With no gateway it has no secret, so a provider is not needed.
            return (
                await self._settings.egress.handle(request) if self._settings.egress else "replaced"
            )
        if isinstance(request, Save):
            await self._save(request)
        elif isinstance(request, ChangeRules):
            await self._settings.change_rules(request)
        elif isinstance(request, UpdateLog):
            if not self._run.saving:  # It caught up before the guest was frozen.
                await self._catch_up()
        elif self._run.stopping is not None:
            raise SandboxError("it is stopping")
        elif isinstance(request, ReadLease):
            self._lifespan.read_lease()
        elif isinstance(request, Assign | Update):
            try:
                if isinstance(request, Update):
                    await self._settings.update(request)
                else:
                    await self._settings.assign(request)
            finally:  # A restore goes on after a failure here, with its time limit in force.
                self._run.ends_at = self._lifespan.ends_at
                await insist(self._save_run_state)
        else:
            self._lifespan.extend(request)
            self._run.ends_at = self._lifespan.ends_at
            self._save_run_state()
        return None

    async def _save(self, request: Save) -> None:
        if self._launch.folder_servers:
            raise mounts.cannot("have a snapshot, a fork or a pause")
        saver = Saver(self._folder, self._launch, self._vmm, self._set_saving)
        await self._catch_up()
        if self._settings.egress:
            await self._settings.egress.stop()
        try:
            if request.into:
                await saver.snapshot(Path(os.fsdecode(request.into)))
            else:
                await saver.pause(wakes=self._waking())
        finally:
            if self._settings.egress and not self._folder.paused.exists():
                self._settings.egress.start()

    async def _catch_up(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._settings.refusals.catch_up)
            group.start_soon(self._jobs.catch_up)

    def _waking(self) -> Waking | None:
        if self._launch.purpose == "visit" and self._saved:
            return self._saved.wakes
        if not self._lifespan.wakes:
            return None
        origin = self._run.origin or os.getpid()
        return Waking(lifetime=self._lifespan.left, ports=self._run.ports, origin=origin)

    async def _stop(self) -> None:
        with anyio.move_on_after(STOP_TIMEOUT), suppress(vsock_rpc.GuestError):
            await self._catch_up()
            with suppress(vsock_rpc.GuestLost):  # It may be on its way down already.
                async with vsock_rpc.AsyncGuest(endpoint.DIRECT) as guest:
                    await guest.shutdown()
            await anyio.sleep_forever()  # The VMM's end cancels this.
        self._run.forced = True
        with suppress(OSError):
            self._save_run_state()

    async def _die_with(self, owner: int) -> None:
        await anyio.wait_readable(owner)
        launch = self._launch
        if launch.purpose == "visit":
            signal.raise_signal(signal.SIGTERM)
            return
        with suppress(*FAILURES):
            if launch.purpose != "bare" and not Folder(Path.cwd()).is_throwaway:
                # It has been given a name since. A restore may have been killed just after that.
                if launch.on_hold and (config := self._folder.config()):
                    await self._handle(
                        Assign(
                            name=launch.name,
                            config=config,
                            secrets=launch.secrets,
                            lifetime=config.lifetime,
                            ports=config.ports,
                        )
                    )
                return
        self._process.kill()

    def _set_saving(self, saving: bool) -> None:
        self._run.saving = saving
        self._save_run_state()

    def _save_run_state(self) -> None:
        records.save(self._folder.run_file, self._run)


def _report(message: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(1, message[:4096])
