"""`AsyncSandbox`: a guest, and the VM around it."""

import builtins
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import anyio

from harness_loader.manifest import HarnessError
from keelvm_build.host.files import atomic_write
from keelvm_build.host.tools import BuildError
from vsock_rpc import AsyncGuest, InvalidArgument, internal
from vsock_rpc.internal import Opening, helper_tasks, in_thread

from . import lifecycle, listing
from .config import options as vm_options
from .config.options import Duration, File, VmOptions
from .egress import log as egress_log
from .egress.log import EgressRecord
from .errors import AlreadyRunning, NotRunning, SandboxError
from .home import folders, snapshots
from .home.folders import Folder
from .listing import SandboxInfo, SnapshotInfo
from .orders import Extend

T = TypeVar("T")

MAX_FORKS = 256

log = logging.getLogger("keelvm")


class AsyncSandbox(AsyncGuest):
    """Made by `start` or `connect`. Leaving `async with` stops the VM only if this booted it."""

    def __init__(self, folder: Folder, supervisor: int | None = None) -> None:
        super().__init__(folder.address)
        self.name = folder.name
        self._folder = folder
        self._supervisor = supervisor  # Set if this object booted the VM.
        self._secrets: Mapping[str, str] = {}  # For a resume or a fork.
        internal.tolerate_silence(self, folder.is_saving)

    @classmethod
    def start(
        cls, name: str | None = None, *, exist_ok: bool = False, **options: Unpack[VmOptions]
    ) -> Opening[Self]:
        """Boot a sandbox, or resume a paused one, and return when it is ready.

        With a `name`, its disk and options are kept for the next start, and it runs until it is
        stopped. Without, it is thrown away when stopped, and dies with this process at the
        latest. With `exist_ok`, one that is already running is joined as it is.
        """

        from .egress import secrets

        async def start_or_join() -> Self:
            vm_options.check(options)
            folder = Folder.named(name)
            snapshot = options.get("snapshot")
            source = None if snapshot is None else snapshots.existing(snapshot)
            while True:
                try:
                    return cls(folder, await _boot(folder, options, source, exist_ok=exist_ok))
                except AlreadyRunning:
                    if not exist_ok:
                        raise
                if await lifecycle.wait_until_ready(folder):
                    return cls(folder)

        async def start() -> Self:
            with _explained():
                box: Self = await start_or_join()
            box._secrets = secrets.passed(options.get("secrets"))
            try:
                if options.get("wait"):
                    await box.wait_for_services()
            except BaseException:
                with anyio.CancelScope(shield=True):  # A named one stays up, to be looked into.
                    await (box.stop() if name is None else box.aclose())
                raise
            return box

        return Opening(start())

    @classmethod
    def connect(cls, name: str, *, stopped_ok: bool = False) -> Opening[Self]:
        """Join a running sandbox. With `stopped_ok`, also one to resume, export or remove."""

        async def connect() -> Self:
            folder = Folder.existing(name)
            if not folder.unnamed:  # The sweep could take that very one.
                await anyio.to_thread.run_sync(folders.sweep)
            if not stopped_ok:
                await lifecycle.require_running(folder)
            return cls(folder)

        return Opening(connect())

    @staticmethod
    async def list() -> builtins.list[SandboxInfo]:
        await anyio.to_thread.run_sync(folders.sweep)
        return _readable([partial(listing.describe, folder) for folder in folders.every()])

    @staticmethod
    async def list_snapshots() -> builtins.list[SnapshotInfo]:
        return _readable([partial(listing.describe_snapshot, path) for path in snapshots.every()])

    @staticmethod
    async def remove_snapshot(name: str) -> None:
        """Sandboxes that were started from it are not affected."""
        await in_thread(partial(snapshots.remove, snapshots.existing(name)))

    async def snapshot(self, name: str | None = None) -> str:
        """Save memory and disk as of one instant, and go on. Returns the snapshot's name."""
        name = f"{self.name.lstrip('_')[:50]}-{os.urandom(4).hex()}" if name is None else name
        snapshots.check_free(name)
        await lifecycle.require_running(self._folder)
        with snapshots.draft() as draft:
            await lifecycle.save(self._folder, draft)
            await in_thread(partial(snapshots.publish, draft, snapshots.path_of(name)))
        return name

    async def fork(self, count: int = 1) -> builtins.list[Self]:
        """Start throwaway copies of this sandbox as it is now: all of them, or none."""
        if not 1 <= count <= MAX_FORKS:
            raise SandboxError(f"a fork makes 1 to {MAX_FORKS} copies, not {count}")
        await lifecycle.require_running(self._folder)
        copies: list[Self] = []
        at_once = anyio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def start(source: Path) -> None:
            async with at_once:
                folder = Folder.named(None)
                supervisor = await _boot(folder, {}, source, known_secrets=self._secrets)
                copies.append(type(self)(folder, supervisor))
                copies[-1]._secrets = self._secrets

        try:
            with _explained(), snapshots.draft() as draft:
                await lifecycle.save(self._folder, draft)
                async with helper_tasks(), anyio.create_task_group() as group:
                    for _ in range(count):
                        group.start_soon(start, draft)
        except BaseException:
            with anyio.CancelScope(shield=True):
                for copy in copies:
                    await copy.stop()
            raise
        return copies

    async def pause(self) -> None:
        """Write the memory to disk and end the VMM. Jobs go on after `resume`."""
        if self._folder.unnamed and not self._supervisor:
            raise SandboxError("a throwaway sandbox can be paused only by whoever started it")
        if await lifecycle.wait_until_ready(self._folder):
            await lifecycle.save(self._folder, None)
        elif not self._folder.paused.exists():
            raise NotRunning(self._folder.why_not_running())

    async def resume(self, *, cold: bool = False) -> None:
        """`cold` drops the saved memory, and boots the disk. A running sandbox is left as it is."""
        await self._resume({"cold": cold}, known_secrets=self._secrets)

    async def _resume(self, options: VmOptions, **how: Any) -> None:
        while not await lifecycle.wait_until_ready(self._folder):
            if not self._folder.paused.exists() or (self._folder.unnamed and not self._supervisor):
                raise NotRunning(f"sandbox {self.name!r} is not paused")
            with _explained(), suppress(AlreadyRunning):
                supervisor = await _boot(self._folder, options, **how)
                self._supervisor = self._supervisor and supervisor
        await internal.keep_jobs(self)

    async def extend(
        self, lifetime: Duration | None = None, *, idle_timeout: Duration | None = None
    ) -> None:
        """Let it live at least `lifetime` from now, or be idle for longer. 0 lifts a limit.

        Neither is ever shortened, and the change lasts until the sandbox stops.
        """
        given = {"lifetime": lifetime, "idle_timeout": idle_timeout}
        order = Extend(*(None if v is None else vm_options.seconds(k, v) for k, v in given.items()))
        await lifecycle.require_running(self._folder)
        await lifecycle.order(self._folder, order, "could not be extended")

    async def allow(self, *rules: str) -> None:
        """Add rules for the gateway, each NAME[=HOST:PORT][,ca=FILE]. They are remembered."""
        from .egress import control

        await control.change(self._folder, add=rules)

    async def deny(self, *names: str) -> None:
        """Remove the rules for these names, and cut what is under way by them."""
        from .egress import control

        await control.change(self._folder, remove=names)

    async def egress_log(self) -> builtins.list[EgressRecord]:
        """The requests that have come to the gateway, oldest first."""
        return await anyio.to_thread.run_sync(egress_log.read, self._folder.egress_log)

    async def export(self, path: File) -> None:
        """Write the whole root as a tar. A stopped sandbox is booted for it, without services."""
        with _explained(), atomic_write(Path(path)) as draft:
            booted = None
            if not await lifecycle.wait_until_ready(self._folder):
                if self._folder.paused.exists() or not self._folder.config():
                    raise NotRunning(self._folder.why_not_running())
                booted = await _boot(self._folder, {}, configure=False)
            try:
                await internal.export(self, draft)
            finally:
                if booted:
                    with anyio.CancelScope(shield=True):
                        await lifecycle.stop(self._folder, force=False, only=booted)

    async def stop(self, *, force: bool = False) -> None:
        """Shut the VM down and wait for it. `force` pulls the plug: unsynced writes are lost."""
        folder = self._folder
        if folder.paused.exists() and not folder.in_use() and not folder.unnamed:
            await (in_thread(self._forget_memory) if force else self._resume({}, online=False))
        await self._stop(force=force)

    async def remove(self) -> None:
        """Stop the VM, and delete the sandbox with its disk."""
        await self._stop(force=True)
        await anyio.to_thread.run_sync(self._folder.remove)

    async def __aexit__(self, *exc_info: object) -> None:
        """Stop the VM only if this object booted it."""
        with anyio.CancelScope(shield=True):
            if self._supervisor:
                await self._stop(force=False, only=self._supervisor)
            else:
                await self.aclose()

    async def _stop(self, *, force: bool, only: int | None = None) -> None:
        try:
            # No one will read a throwaway disk again, so it need not be left clean.
            await lifecycle.stop(self._folder, force=force or self._folder.unnamed, only=only)
        finally:
            await internal.disconnect(self)
        if self._folder.unnamed:
            await anyio.to_thread.run_sync(self._folder.remove)

    def _forget_memory(self) -> None:
        lock = self._folder.claim()
        try:
            snapshots.remove(self._folder.paused)
        finally:
            os.close(lock)


async def _boot(folder: Folder, options: VmOptions, source: Path | None = None, **how: Any) -> int:
    from .starting import Start  # It brings in the builder, which joining a sandbox does not need.

    return await Start(folder, options, source, **how).run()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BuildError, HarnessError, InvalidArgument) as error:
        raise SandboxError(str(error)) from None


def _readable(describers: list[Callable[[], T | None]]) -> list[T]:
    found = []
    for describe in describers:
        try:
            found.append(describe())
        except SandboxError as error:  # One bad record must not hide the others.
            log.warning("%s", error)
    return [info for info in found if info]
