"""`AsyncSandbox`: a guest, and the VM around it."""

import builtins
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Self, Unpack

import anyio

from keelvm_build.host.files import atomic_write
from keelvm_build.host.tools import BuildError
from vsock_rpc import AsyncGuest, InvalidArgument, internal
from vsock_rpc.internal import Opening, helper_tasks, in_thread, uninterrupted

from .config import kinds, mounts, secrets
from .config.generated import VmOptions
from .config.kinds import Duration, File
from .config.options import check
from .egress import log as egress_log
from .egress.log import EgressRecord
from .errors import AlreadyRunning, NoSuchSandbox, NotRunning, SandboxError
from .home import folders, listing, snapshots
from .home.folders import Folder
from .home.listing import SandboxInfo, SnapshotInfo
from .start.request import Request
from .supervisor import client
from .supervisor.protocol import Extend
from .tasks import threaded

MAX_FORKS = 256


class AsyncSandbox(AsyncGuest):
    """A guest and the VM around it. Get one from `start` or `connect`.

    It belongs to that one sandbox, across stops and starts. Once the sandbox has been removed, its
    calls raise `NoSuchSandbox`, even if another sandbox has the name by then.

    Leaving its `with` block stops the VM if this object booted it, and otherwise only disconnects.

    It can be pickled for another process on this host. That copy has no secret's value, and has not
    booted the VM.
    """

    def __init__(self, folder: Folder, supervisor: int | None = None) -> None:
        super().__init__(folder.address)
        self.name = folder.name
        self._folder = folder
        self._supervisor = supervisor  # Set if this object booted the VM.
        self._secrets: Mapping[str, str] = {}  # For a resume or a fork.
        internal.tolerate_silence(self, folder.is_saving)
        internal.verify_connections(self, folder.require)
        internal.wake_with(self, self._wake)
        internal.outlast_boots(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._folder.handle_for_others(),)

    @classmethod
    def start(
        cls, name: str | None = None, *, exist_ok: bool = False, **options: Unpack[VmOptions]
    ) -> Opening[Self]:
        """Boot a sandbox, or resume a paused one, and return when it is ready.

        A sandbox with a `name` keeps its disk and options for the next start, and runs until it is
        stopped. One without is deleted when it is stopped, and ends with this process at the
        latest. If the name is running already, this raises `AlreadyRunning` or, with `exist_ok`,
        joins that sandbox as it is.

        It raises `BootError` if the guest does not become ready, and `CannotRestore` if saved
        memory cannot be loaded. After an error or a cancel, a new sandbox does not exist, unless
        it has a name and only its `wait` was left.
        """
        return Opening(cls._open(name, options, exist_ok=exist_ok))

    @classmethod
    async def _open(
        cls,
        name: str | None,
        options: VmOptions,
        *,
        exist_ok: bool = False,
        on_hold: bool = False,
        saved: Path | None = None,
    ) -> Self:
        """`saved` is a saved machine to copy that is no snapshot by name."""

        async def start_or_join() -> Self:
            check(options)
            snapshot = options.get("snapshot")
            source = saved if snapshot is None else snapshots.existing(snapshot)
            known = secrets.passed(options.get("secrets"))
            request = Request(options, source, exist_ok, secrets=known, on_hold=on_hold)
            while True:
                try:
                    folder = Folder.named(name)
                    return cls(folder, await _start(folder, request))
                except AlreadyRunning:
                    if not exist_ok:
                        raise
                with suppress(NoSuchSandbox):
                    if await client.wait_until_ready(folder := Folder.existing(folder.name)):
                        return cls(folder)

        with _explained():
            box: Self = await start_or_join()
        box._secrets = secrets.passed(options.get("secrets"))
        try:
            if (wait := options.get("wait")) or (wait is None and box._has_docker()):
                await box.wait_for_services()
        except BaseException:
            # A named one stays up, to be looked into.
            await uninterrupted(box.stop if name is None else box.aclose)
            raise
        return box

    @classmethod
    def connect(cls, name: str, *, stopped_ok: bool = False) -> Opening[Self]:
        """Join a running sandbox, after waiting for a start that is under way.

        It raises `NoSuchSandbox` or `NotRunning`. With `stopped_ok`, a stopped or paused sandbox is
        returned too, for `resume`, `export`, `remove` and the like.
        """

        async def connect() -> Self:
            folder = Folder.existing(name)
            if not folder.is_throwaway:  # The sweep could take that very one.
                await in_thread(folders.sweep)
            if not (stopped_ok or await client.wait_until_ready(folder) or _can_wake(folder)):
                raise folder.not_running()
            return cls(folder)

        return Opening(connect())

    @staticmethod
    async def list(*, labels: Mapping[str, str | None] | None = None) -> builtins.list[SandboxInfo]:
        """Describe all sandboxes, or those that have all these labels. None stands for any value.

        One whose record is damaged is logged and left out.
        """
        return await in_thread(partial(listing.all_sandboxes, labels or {}))

    @staticmethod
    async def list_snapshots() -> builtins.list[SnapshotInfo]:
        """Describe all snapshots. One whose record is damaged is logged and left out."""
        return await in_thread(listing.all_snapshots)

    @staticmethod
    async def remove_snapshot(name: str) -> None:
        """Delete a snapshot, or raise `NoSuchSnapshot`. Its copies are not affected."""
        await in_thread(partial(snapshots.remove, snapshots.existing(name)))

    async def snapshot(self, name: str | None = None) -> str:
        """Save the memory and the disk as of one instant, and return the snapshot's name.

        The sandbox goes on running, also if this fails. Without a `name`, one is made up.
        """
        name = f"{self.name.lstrip('_')[:50]}-{os.urandom(4).hex()}" if name is None else name
        snapshots.check_free(name)
        await self._require_running()
        async with threaded(snapshots.draft()) as draft:
            await client.snapshot(self._folder, draft)
            await in_thread(partial(snapshots.add, draft, name))
        return name

    async def fork(self, count: int = 1) -> builtins.list[Self]:
        """Start throwaway copies of this sandbox as it is now. Stop each when you are done.

        After an error or a cancel, none of them is left.
        """
        if not 1 <= count <= MAX_FORKS:
            raise SandboxError(f"a fork makes 1 to {MAX_FORKS} copies, not {count}")
        return await self._fork([Folder.named(None) for _ in range(count)])

    async def _fork(self, targets: Sequence[Folder]) -> builtins.list[Self]:
        await self._require_running()
        copies: list[Self] = []
        at_once = anyio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def start(folder: Folder, source: Path) -> None:
            async with at_once:
                supervisor = await _start(folder, Request({}, source, secrets=self._secrets))
                copies.append(type(self)(folder, supervisor))
                copies[-1]._secrets = self._secrets

        async def remove_copies() -> None:
            for copy in copies:
                with suppress(OSError):  # A sweep removes it, and the others must still go.
                    await copy.remove()

        try:
            with _explained():
                async with threaded(snapshots.draft()) as draft:
                    await client.snapshot(self._folder, draft)
                    async with helper_tasks(), anyio.create_task_group() as group:
                        for folder in targets:
                            group.start_soon(start, folder, draft)
        except BaseException:
            await uninterrupted(remove_copies)
            raise
        return copies

    async def restore(self, snapshot: str, *, cold: bool = False) -> None:
        """Go back to a snapshot, and run on from there. All that came after it is discarded.

        The name, the handles, the settings, the time that is left and the forwards stay. With
        `cold`, the snapshot's disk is booted without its memory. After an error the sandbox is as
        it was. After a cancel it is that, or restored.
        """
        folder, source = self._folder, snapshots.existing(snapshot)
        folder.require()
        if folder.is_throwaway and not self._supervisor:
            raise SandboxError("a throwaway sandbox can be restored only by whoever started it")
        if (config := client.config_of(folder)).mounts:
            raise mounts.cannot("go back to a snapshot")
        # Two VMs cannot have one tap open.
        makes_way = config.net.startswith("tap:") and folder.is_ready()
        if makes_way:
            await self.pause()
        await _import_start()
        from .start.handover import Restore

        restore = Restore(folder, self._secrets)
        try:
            with _explained():
                await restore.run(source, cold=cold)
        finally:
            if restore.supervisor:
                self._supervisor = self._supervisor and restore.supervisor
            elif makes_way:
                await uninterrupted(self.resume)
        await internal.listen_again(self)

    async def pause(self) -> None:
        """Save the memory to disk and end the VM. Its jobs go on after `resume`.

        If this fails, the sandbox goes on running. A cancel does not stop the pause.
        """
        if self._folder.is_throwaway and not self._supervisor:
            raise SandboxError("a throwaway sandbox can be paused only by whoever started it")
        if await client.wait_until_ready(self._folder):
            await client.pause(self._folder)
        elif not self._folder.is_paused():
            raise self._folder.not_running()
        elif self._folder.waking():
            await in_thread(partial(snapshots.keep_paused, self._folder))

    async def resume(self, *, cold: bool = False) -> None:
        """Run a paused sandbox again. A running one is left as it is.

        If its memory cannot be loaded, this raises `CannotRestore` and it stays paused. `cold`
        discards the memory and boots the disk. A cancel may leave it paused or running.
        """
        request = Request({"cold": cold}, resume_only=True, secrets=self._secrets)
        while not await client.wait_until_ready(self._folder):
            self._folder.require()
            is_anothers = self._folder.is_throwaway and not self._supervisor
            if is_anothers or not (self._folder.paused.exists() or self._folder.in_use()):
                raise NotRunning(f"sandbox {self.name!r} is not paused")
            with _explained(), suppress(AlreadyRunning):
                await _start(self._folder, request)
                self._supervisor = self._supervisor and (self._folder.origin() or self._supervisor)
        await internal.keep_jobs(self)

    async def extend(
        self, lifetime: Duration | None = None, *, idle_timeout: Duration | None = None
    ) -> None:
        """Let it live at least `lifetime` from now, or be idle for longer. 0 lifts a limit.

        Neither is ever shortened, and the change lasts until the sandbox stops.
        """
        given = {"lifetime": lifetime, "idle_timeout": idle_timeout}
        request = Extend(*(None if v is None else kinds.seconds(k, v) for k, v in given.items()))
        await self._require_running()
        await client.send(self._folder, request, "could not be extended")

    async def allow(self, *rules: str) -> None:
        """Let the guest reach these names.

        Each is [http://]NAME[:PORT][=HOST:PORT][,tls=pass][,ca=FILE], or @FILE for a file of them.
        The sandbox remembers them, and need not be running.
        """
        await client.change_rules(self._folder, add=rules)

    async def deny(self, *names: str) -> None:
        """Remove the rules for these names, and end the connections that they allowed.

        A bare name stands for all of its rules, and NAME:PORT or http://NAME for that one.
        """
        await client.change_rules(self._folder, remove=names)

    async def egress_log(self) -> builtins.list[EgressRecord]:
        """The requests that have come to the gateway, oldest first."""
        await client.update_egress_log(self._folder)
        records = await in_thread(partial(egress_log.read, self._folder.egress_log))
        self._check_not_replaced()
        return records

    async def export(self, path: File) -> None:
        """Write the whole root as a tar. A stopped sandbox is booted for it, without services."""
        folder = self._folder
        with _explained():
            async with threaded(atomic_write(Path(path))) as draft:
                booted = None
                await self._wake()
                if not await client.wait_until_ready(folder):
                    if folder.paused.exists() or not folder.config():
                        raise folder.not_running()
                    booted = await _start(folder, Request({}, purpose="bare"))
                try:
                    await internal.export(self, draft)
                finally:
                    if booted:
                        await uninterrupted(partial(client.stop, folder, force=False, only=booted))

    async def stop(self, *, force: bool = False) -> None:
        """Shut the VM down, and return when it has gone. A throwaway sandbox is deleted too.

        Jobs get SIGTERM and 5 s to end. With `force` the VM is killed at once: writes that were not
        synced are lost, and so is the memory of a paused sandbox. A shutdown that has begun goes on
        after a cancel.
        """
        self._check_not_replaced()
        if self._folder.is_throwaway:  # No one will read its disk again, so it need not be clean.
            await uninterrupted(self.remove)
            return
        try:
            await client.stop(self._folder, force=force)
            while self._folder.is_paused():
                with suppress(AlreadyRunning, NotRunning):  # Someone else was quicker.
                    await (in_thread(self._discard_memory) if force else self._resume_to_stop())
                await client.stop(self._folder, force=force)
        finally:
            await internal.disconnect(self)

    async def remove(self) -> None:
        """Kill the VM, and delete the sandbox with its disk. If it is gone already, do nothing."""
        self._check_not_replaced()
        try:
            await client.remove(self._folder)
        finally:
            await internal.disconnect(self)

    async def __aexit__(self, *exc_info: object) -> None:
        await uninterrupted(self._leave)

    async def _leave(self) -> None:
        if not self._supervisor:
            await self.aclose()
        elif self._folder.is_throwaway:
            await self.remove()
        elif (waking := self._folder.waking()) and waking.origin == self._supervisor:
            await self.stop()
        else:
            pid = self._folder.supervisor_pid()
            is_ours = self._folder.origin() == self._supervisor
            await client.stop(
                self._folder, force=False, only=pid if is_ours and pid else self._supervisor
            )
            await internal.disconnect(self)

    async def _assign(self, name: str | None, given: VmOptions) -> Self:
        """Put a sandbox that was started on hold to use. With a `name`, this handle is spent."""
        from .start.handover import assign

        if given.get("secrets") is not None:
            self._secrets = secrets.passed(given["secrets"])
        with _explained():
            folder = await assign(self._folder, name, given, self._secrets)
        if name is None:
            return self
        await internal.disconnect(self)
        named = type(self)(folder, self._supervisor)
        named._secrets = self._secrets
        return named

    async def _wake(self) -> bool:
        """Resume it if it paused itself when idle. Returns whether a call should try again."""
        folder = self._folder
        if folder.is_ready() or not ((config := folder.config()) and config.on_idle == "pause"):
            return False
        if await client.wait_until_ready(folder):
            return True
        if not _can_wake(folder, is_owner=bool(self._supervisor)):
            return folder.in_use()  # Another call has begun to wake it.
        await self.resume()
        return True

    def _has_docker(self) -> bool:
        return bool((config := self._folder.config()) and config.docker)

    async def _require_running(self) -> None:
        await self._wake()
        await client.require_running(self._folder)

    def _check_not_replaced(self) -> None:
        """For the calls that have nothing to do, and so succeed, if the sandbox is simply gone."""
        if self._folder.path.exists():
            self._folder.require()

    async def _resume_to_stop(self) -> None:
        with _explained():
            await _start(self._folder, Request({}, resume_only=True, purpose="stop"))

    def _discard_memory(self) -> None:
        with self._folder.locked(), suppress(FileNotFoundError):
            snapshots.remove(self._folder.paused)


def _can_wake(folder: Folder, *, is_owner: bool = False) -> bool:
    return (is_owner or not folder.is_throwaway) and bool(folder.waking())


async def _start(folder: Folder, request: Request) -> int:
    await _import_start()
    from .start.run import start

    return await start(folder, request)


async def _import_start() -> None:
    """It brings in the builder, which takes long to import, and which joining does not need."""
    await in_thread(partial(import_module, ".start.handover", __package__))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BuildError, InvalidArgument) as error:
        raise SandboxError(str(error)) from None
