"""The steps of a start in their order, and what is undone when one of them fails.

Any step may fail or be cancelled. Afterwards a new sandbox does not exist, and an existing one is
stopped or still paused. The exception is a resume that is cancelled once its supervisor runs: that
goes on, since the guest's memory may be nowhere else by then.
"""

import fcntl
import logging
from functools import partial
from pathlib import Path

import anyio

from keelvm_build import store
from keelvm_build.host.files import stamp
from keelvm_build.images import bases
from keelvm_build.kernels import kernel
from vsock_rpc import AsyncGuest, GuestError
from vsock_rpc.internal import in_thread, uninterrupted

from ..desktop import session
from ..errors import (
    AlreadyRunning,
    BootError,
    DesktopError,
    NoSuchSnapshot,
    SandboxError,
    cannot_restore,
)
from ..home import folders, logfiles, prune, records, snapshots, warm
from ..home.folders import Folder, Lock
from ..supervisor import client
from ..tasks import polled_lock, threaded
from ..vmm import firecracker
from . import spawning
from .launch import BootFailed, Launched, launch
from .plan import Plan, Source, make_plan, owner_of
from .prepare import prepare
from .request import Request

log = logging.getLogger("keelvm")


async def start(folder: Folder, request: Request) -> int:
    """Boot or resume a sandbox, and return its supervisor's pid once the guest is ready.

    If `folder` has no identity, it gets that of the sandbox.
    """
    spawning.get_ready()
    attempt = _Attempt(folder, request)
    try:
        return await attempt.run()
    except (BootError, NoSuchSnapshot) as error:
        # A supervisor that was killed, as by `rm --force`, says nothing against the warm guest.
        if not attempt.warm_guest or not isinstance(error, BootFailed | NoSuchSnapshot):
            raise attempt.explain(error) from None
        reason = str(error).partition("\n")[0]
    if request.options.get("warm"):
        log.warning("making the warm guest again: %s", reason)
    else:
        log.warning("booting afresh, since the warm guest did not start: %s", reason)
        request = request._replace(options={**request.options, "warm": False})
    await in_thread(partial(warm.discard, attempt.warm_guest))
    folder.id = None
    return await _Attempt(folder, request).run()


class _Attempt:
    def __init__(self, folder: Folder, request: Request, plan: Plan | None = None) -> None:
        self._folder = folder
        self._request = request
        self._plan = plan
        # Threads set these themselves, since a cancel could lose what they return.
        self._lock: Lock | None = None
        self._is_new = False
        self._supervisor: Launched | None = None
        self.warm_guest: Path | None = None

    async def run(self) -> int:
        try:
            await in_thread(self._lock_folder)
            if not self._is_new:
                async with polled_lock(self._folder.disk_lock):
                    pass  # A later prune finds the sandbox in use.
            async with polled_lock(store.users_lock(), fcntl.LOCK_SH), threaded(store.user()):
                self._plan = self._plan or await self._make_plan()
                await in_thread(partial(prepare, self._folder, self._plan))
            if old := self._request.replaces:
                await in_thread(partial(logfiles.link, old.egress_log, self._folder.egress_log))
                await in_thread(partial(logfiles.link, old.history_log, self._folder.history_log))
            await in_thread(self._launch)
            assert self._supervisor
            await in_thread(prune.keep_limit)  # While the guest boots.
            await self._supervisor.wait_until_ready()
            if self._plan.restores and self._request.purpose == "use":
                await client.warn_of_unusable_rules(self._folder, self._plan.config.allow)
            elif self._request.purpose == "use":
                try:
                    await _start_desktop(self._folder, self._plan)
                except (DesktopError, GuestError, OSError) as error:  # Its files still matter.
                    log.warning("%s", error)
            return self._supervisor.pid
        except BaseException as error:
            await uninterrupted(partial(self._undo, error))
            raise
        finally:
            if self._supervisor:
                self._supervisor.close()

    def explain(self, error: Exception) -> Exception:
        """Add to a failed restore's error what has become of the memory."""
        plan, folder = self._plan, self._folder
        if not (self._supervisor and plan and plan.restores):
            return error
        if plan.source or folder.paused.exists():
            if isinstance(error, BootFailed):
                return cannot_restore(plan.restores, error.reason)
            return error
        lost = "The guest had already run, so its saved memory and its running jobs are lost."
        return BootError(f"{error}\n{lost} Its disk is kept: start it to boot that.")

    def _lock_folder(self) -> None:
        folders.sweep()
        self._lock = self._folder.lock()
        self._is_new = self._folder.is_new()
        if self._is_new and self._request.lease:
            self._folder.set_lease(self._request.lease)

    async def _make_plan(self) -> Plan:
        plan = await anyio.to_thread.run_sync(
            partial(make_plan, self._folder, self._request),
            abandon_on_cancel=True,
            limiter=anyio.CapacityLimiter(1),  # A long build must not use up the shared threads.
        )
        given = self._request.options
        is_wanted = given.get("warm")
        if is_wanted is None:
            is_wanted = _is_safe_to_warm(plan) and not given.get("cold")
        if not (self._is_new and is_wanted and not plan.source):
            return plan
        path = _warm_path(plan, owner := owner_of(self._folder, self._request))
        try:
            # Most images of an evaluation are started once, and a warm guest is large.
            is_sure = given.get("warm") or plan.config.source in bases.BY_NAME
            if not (is_sure or await in_thread(partial(warm.was_wanted, path))):
                return plan
            await _keep_warm(plan, path)
        except (SandboxError, OSError) as error:
            if given.get("warm") or isinstance(error, BootError):  # That would only fail again.
                raise
            log.warning("booting afresh, since no guest can be kept warm: %s", error)
            return plan
        self.warm_guest = path
        source = Source(path, snapshots.read(path), is_shared=False, is_anothers=owner is None)
        return plan._replace(machine=source.saved.machine, source=source, restores="a warm guest")

    def _launch(self) -> None:
        assert self._lock
        assert self._plan
        self._supervisor = launch(self._folder, self._lock, self._plan, self._request)

    async def _undo(self, error: BaseException) -> None:
        is_resume = not self._is_new and self._plan and self._plan.restores
        try:
            if self._supervisor and (not is_resume or isinstance(error, BootError)):
                await client.stop(self._folder, force=True, only=self._supervisor.pid)
            if self._is_new:
                await in_thread(partial(self._folder.remove, self._lock))
        except AlreadyRunning:
            pass  # Someone else has started it meanwhile, so it is theirs.
        finally:
            if self._lock:
                self._lock.release()


def _is_safe_to_warm(plan: Plan) -> bool:
    """Whether a copy of one boot is as good as a boot of its own, and can surely be made."""
    config, machine = plan.config, plan.machine
    return (
        not config.mounts
        and config.has_image  # A root disk would be copied twice.
        and config.kernel in kernel.OURS  # Another may lack what a save or a reseed needs.
        and config.guest_init == "none"  # Copies would share systemd's machine id and keys.
        and not (machine.nic or "").startswith("tap:")  # Others see the boot that is thrown away.
        and not (machine.vmm == "firecracker" and machine.version in firecracker.VSOCK_FAULTS)
    )


def _warm_path(plan: Plan, owner: str | None) -> Path:
    """Where its warm guest is. Each key has its own, since shared pages leak timing."""
    config = plan.config
    root_disk = None if config.has_image else stamp(Path(config.source or ""))
    has_desktop = config.source == bases.DESKTOP.name
    sameness = plan.machine, plan.files, config.disk_size, root_disk, has_desktop
    return warm.path_for(records.FORMAT, *sameness, owner or "")


async def _keep_warm(plan: Plan, path: Path) -> None:
    """See to it that `path` is the snapshot of a guest that has booted by this plan."""
    if not await in_thread(partial(warm.is_intact, path)):
        # So that many first starts at once boot one guest.
        async with polled_lock(path.with_name(f".{path.name[:2]}.lock")):
            if not await in_thread(partial(warm.is_intact, path)):
                log.info("booting a guest to keep warm")
                await _make_warm_guest(plan, path)


async def _make_warm_guest(plan: Plan, path: Path) -> None:
    folder = Folder.named(None)
    await _Attempt(folder, Request({}, purpose="bare"), plan._replace(secrets={})).run()
    try:
        await _start_desktop(folder, plan)
        async with threaded(snapshots.draft()) as draft:
            await client.snapshot(folder, draft)
            await in_thread(partial(warm.publish, draft, path))
    finally:
        await uninterrupted(partial(client.remove, folder))


async def _start_desktop(folder: Folder, plan: Plan) -> None:
    """Start any desktop, but no browser: its copies would all draw the same random numbers."""
    if plan.config.source == bases.DESKTOP.name:
        async with AsyncGuest(folder.address) as guest:
            await session.start(guest)
