"""`AsyncSandbox`: a guest, and the VM around it."""

import builtins
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, Unpack, cast

import anyio

from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import Opening, uninterrupted

from . import changes, hosts
from .attending.asking import Asker, Decide
from .attending.renewing import Renewer, Source, first_values
from .changes import Change
from .config import kinds, rulefiles
from .config.generated import VmOptions
from .config.kinds import Duration, File
from .config.options import check
from .desktop.calls import AsyncDesktop
from .egress.log import EgressRecord
from .errors import NoSuchSandbox, SandboxError
from .history import HistoryRecord
from .home.listing import SandboxInfo, SnapshotInfo
from .hosts.base import Handle, Host, Start, explained
from .repo.calls import AsyncRepo

if TYPE_CHECKING:
    from .blocking import Sandbox

S = TypeVar("S", bound="AsyncSandbox")
T = TypeVar("T")

MAX_FORKS = 256


class AsyncSandbox(AsyncGuest):
    """A guest and the VM around it. Get one from `start` or `connect`.

    Beside its calls, it has `files`, `repo` and `desktop`.

    It belongs to that one sandbox, across stops and starts. Once the sandbox has been removed, its
    calls raise `NoSuchSandbox`, even if another sandbox has the name by then.

    Leaving its `with` block stops the VM if this object booted it, and otherwise only disconnects.

    It can be pickled for another process that can reach its host. That copy has no secret's value,
    and has not booted the VM. A remote one has its server's key.
    """

    def __init__(self, handle: Handle) -> None:
        super().__init__(handle.address)
        self.name = handle.name
        self.repo = AsyncRepo(self, handle)
        self.desktop = AsyncDesktop(self, handle.name)
        self._handle = handle
        self._asker, self._renewer = Asker(handle), Renewer(handle)
        handle.prepare_client(self)
        internal.wake_with(self, handle.wake, lambda: handle.absence)
        internal.outlast_boots(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._handle.for_others(),)

    @classmethod
    def start(
        cls,
        name: str | None = None,
        *,
        exist_ok: bool = False,
        host: str | Host | None = None,
        **options: Unpack[VmOptions],
    ) -> Opening[Self]:
        """Boot a sandbox, or resume a paused one, and return when it is ready.

        A sandbox with a `name` keeps its disk and options for the next start, and runs until it is
        stopped. One without is deleted when it is stopped, and ends with this process at the
        latest. If the name is running already, this raises `AlreadyRunning` or, with `exist_ok`,
        joins that sandbox as it is. `host` is a server's URL. By default it is $KEELVM_HOST or, as
        with "", this machine.

        It raises `BootError` if the guest does not become ready, and `CannotRestore` if saved
        memory cannot be loaded. After an error or a cancel, a new sandbox does not exist, unless
        it has a name and only its `wait` was left.
        """

        async def start() -> Self:
            with explained():
                check(options)
            return await started(cls, hosts.find(host), Start(name, options, {}, exist_ok))

        return Opening(start())

    @classmethod
    def connect(
        cls, name: str, *, stopped_ok: bool = False, host: str | Host | None = None
    ) -> Opening[Self]:
        """Join a running sandbox, after waiting for a start that is under way.

        It raises `NoSuchSandbox` or `NotRunning`. With `stopped_ok`, a stopped or paused sandbox is
        returned too, for `resume`, `export`, `remove` and the like.
        """

        async def connect() -> Self:
            return cls(await hosts.find(host).connect(name, stopped_ok=stopped_ok))

        return Opening(connect())

    @staticmethod
    async def list(
        *, labels: Mapping[str, str | None] | None = None, host: str | Host | None = None
    ) -> builtins.list[SandboxInfo]:
        """Describe all sandboxes, or those that have all these labels. None stands for any value.

        One whose record is damaged is logged and left out.
        """
        return await hosts.find(host).list(labels or {})

    @staticmethod
    async def list_snapshots(*, host: str | Host | None = None) -> builtins.list[SnapshotInfo]:
        """Describe all snapshots. One whose record is damaged is logged and left out."""
        return await hosts.find(host).list_snapshots()

    @staticmethod
    async def remove_snapshot(name: str, *, host: str | Host | None = None) -> None:
        """Delete a snapshot, or raise `NoSuchSnapshot`. Its copies are not affected."""
        await hosts.find(host).remove_snapshot(name)

    async def snapshot(self, name: str | None = None, *, labels: Mapping[str, str] = {}) -> str:
        """Save the memory and the disk as of one instant, and return the snapshot's name.

        The sandbox stays as it is, also if this fails. Of a stopped one, only the disk is saved.
        Without a `name`, one is made up.
        """
        name = f"{self.name.lstrip('_')[:50]}-{os.urandom(4).hex()}" if name is None else name
        await self._handle.snapshot(name, labels=dict(labels))
        return name

    async def fork(self, count: int = 1) -> builtins.list[Self]:
        """Start throwaway copies of this sandbox as it is now. Stop each when you are done.

        After an error or a cancel, none of them is left.
        """
        if not 1 <= count <= MAX_FORKS:
            raise SandboxError(f"a fork makes 1 to {MAX_FORKS} copies, not {count}")
        copies = [type(self)(copy) for copy in await self._handle.fork([None] * count)]
        for copy in copies:
            copy._renewer.start(self._renewer.sources)
            copy.repo._source = self.repo._source
        return copies

    async def restore(self, snapshot: str, *, cold: bool = False) -> None:
        """Go back to a snapshot, and run on from there. All that came after it is discarded.

        The name, the handles, the settings, the time that is left and the forwards stay. With
        `cold`, the snapshot's disk is booted without its memory. After an error the sandbox is as
        it was. After a cancel it is that, or restored.
        """
        await self._handle.restore(snapshot, cold=cold)
        await self._report_in()
        await internal.listen_again(self)

    async def pause(self) -> None:
        """Save the memory to disk and end the VM. Its jobs go on after `resume`.

        If this fails, the sandbox goes on running. A cancel does not stop the pause.
        """
        await self._handle.pause()

    async def resume(self, *, cold: bool = False) -> None:
        """Run a paused sandbox again. A running one is left as it is.

        If its memory cannot be loaded, this raises `CannotRestore` and it stays paused. `cold`
        discards the memory and boots the disk. A cancel may leave it paused or running.
        """
        await self._handle.resume(cold=cold)
        await self._report_in()
        await internal.keep_jobs(self)

    async def extend(
        self, lifetime: Duration | None = None, *, idle_timeout: Duration | None = None
    ) -> None:
        """Let it live at least `lifetime` from now, or be idle for longer. 0 lifts a limit.

        Neither is ever shortened, and the change lasts until the sandbox stops.
        """
        given = {"lifetime": lifetime, "idle_timeout": idle_timeout}
        await self._handle.extend(
            *(None if v is None else kinds.seconds(k, v) for k, v in given.items())
        )

    async def allow(self, *rules: str) -> None:
        """Let the guest reach these names.

        Each is [http://]NAME[:PORT][=HOST:PORT][,only=METHOD:/PATH][,tls=pass][,private][,ca=FILE],
        or @FILE for a file of them. The sandbox remembers them, and need not be running.
        """
        await self._handle.change_rules(await _reading(partial(rulefiles.parse_rules, rules)), [])

    async def deny(self, *names: str) -> None:
        """Remove the rules for these names, and end the connections that they allowed.

        A bare name stands for all of its rules, and NAME:PORT or http://NAME for that one.
        """
        await self._handle.change_rules(
            [], await _reading(partial(rulefiles.parse_all, names, str))
        )

    async def ask(self, decide: Decide | None) -> None:
        """From now on, call `decide` with each request that no rule allows, one at a time.

        It runs in the background, and returns "once", "always" or "deny". The guest's request
        waits up to 60 s for that. This ends with `ask(None)`, or when this object closes.
        """
        await (self._asker.start(decide) if decide else self._asker.stop())

    async def update(
        self, *, unlabel: Sequence[str] = (), **options: Unpack[VmOptions]
    ) -> builtins.list[str]:
        """Change options, and return the names of those that wait for the sandbox's next boot.

        `labels` are added, and those in `unlabel` are removed. `secrets` are added or get new
        values, and an empty list removes them all. Any other option replaces the one before.
        """
        with explained():
            given = cast(VmOptions, check(options))
        if secrets := given.get("secrets"):
            del given["secrets"]
        later = await self._handle.update(given, unlabel) if given or unlabel else []
        if secrets:
            await self._renewer.replace(secrets)
        elif secrets is not None:
            await self._renewer.stop()
        return later

    async def history(self) -> builtins.list[HistoryRecord]:
        """Its jobs, its requests and its starts and stops, oldest first. It need not be running."""
        return await self._handle.history()

    async def changes(self) -> builtins.list[Change]:
        """The files that were added, changed or removed, against the image.

        A stopped or paused sandbox is left so, and none of its jobs or services runs.
        """
        async with self._handle.visit() as guest:
            return await changes.of_guest(guest)

    async def egress_log(self) -> builtins.list[EgressRecord]:
        """The requests that have come to the gateway, oldest first."""
        return await self._handle.egress_log()

    async def export(self, path: File) -> None:
        """Write the whole root as a tar. The sandbox need not be running."""
        await self._handle.export(Path(path))

    async def stop(self, *, force: bool = False) -> None:
        """Shut the VM down, and return when it has gone. A throwaway sandbox is deleted too.

        Jobs get SIGTERM and 5 s to end. With `force` the VM is killed at once: writes that were not
        synced are lost, and so is the memory of a paused sandbox. A shutdown that has begun goes on
        after a cancel.
        """
        await self._end(partial(self._handle.stop, force=force))

    async def remove(self) -> None:
        """Kill the VM, and delete the sandbox with its disk. If it is gone already, do nothing."""
        await self._end(self._handle.remove)

    async def _end(self, how: Callable[[], Awaitable[None]]) -> None:
        is_replaced = False
        try:
            await how()
        except NoSuchSandbox:
            is_replaced = True  # Later calls should say so too.
            raise
        finally:
            if not is_replaced:
                await uninterrupted(self._disconnect)

    async def aclose(self) -> None:
        """Disconnect. This client's foreground jobs are killed, and its forwards closed."""
        await uninterrupted(self._stop_attending)
        await super().aclose()

    async def _disconnect(self) -> None:
        await self._stop_attending()
        await internal.disconnect(self)

    async def _report_in(self) -> None:
        await self._asker.report_in()
        await self._renewer.report_in()

    async def _stop_attending(self) -> None:
        await self._asker.stop()
        await self._renewer.stop()
        await self.desktop._close()

    async def __aexit__(self, *exc_info: object) -> None:
        await uninterrupted(self._leave)

    async def _leave(self) -> None:
        if not self._handle.run:
            await self.aclose()
        elif self._handle.is_throwaway:
            await self.stop()
        else:
            await self._handle.stop_own_run()
            await self._disconnect()


async def started(kind: type[S], host: Host, request: Start) -> S:
    """Start a sandbox with the secrets in its options, and return its client when it is ready."""
    values, sources = await first_values(request.options.get("secrets"))
    handle = await host.start(request._replace(secrets=values))
    return await opened(kind, handle, request.options, sources)


async def opened(
    kind: type[S], handle: Handle, options: VmOptions, sources: Mapping[str, Source] = {}
) -> S:
    """A client of a sandbox that was just started with these options, once it is ready for use."""
    box = kind(handle)
    try:
        box._renewer.start(sources)
        await box._report_in()
        if (wait := options.get("wait")) or (wait is None and handle.has_docker):
            await box.wait_for_services()
    except BaseException:
        # A named one stays up, to be looked into.
        await uninterrupted(box.stop if handle.is_throwaway else box.aclose)
        raise
    return box


async def assigned(box: AsyncSandbox, name: str | None, given: VmOptions) -> AsyncSandbox:
    """Put a sandbox that was started on hold to use. With a `name`, `box` is spent."""
    handle, sources = box._handle, {**box._renewer.sources}
    await box._renewer.stop()
    if given.get("secrets") is not None:
        handle.secrets, sources = await first_values(given["secrets"])
    if (named := await handle.assign(name, given)) is not handle:
        await box._disconnect()
        box = AsyncSandbox(named)
    box._renewer.start(sources)
    return box


def handle_of(box: "AsyncSandbox | Sandbox") -> Handle:
    """For keelvm's own commands and servers, which need more than a user's calls."""
    return box._handle if isinstance(box, AsyncSandbox) else box._inner._handle


def has_sources(box: "Sandbox") -> bool:
    """Whether it still renews any secret, which ends once someone else has replaced them."""
    return bool(box._inner._renewer.sources)


async def _reading(work: Callable[[], T]) -> T:
    """A file of rules may be a pipe that never ends."""
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)
