"""The steps of a start in their order, and what is undone when one of them fails."""

import fcntl
import logging
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

from keelvm_build.host.files import stamp
from vsock_rpc.internal import in_thread

from ..errors import BootError, CannotRestore, SandboxError, cannot_restore
from ..home import folders, records, snapshots, store, warm
from ..home.folders import Folder
from ..supervisor import client
from .launch import Launched, launch
from .plan import Plan, Source, make_plan
from .prepare import prepare
from .request import Request

log = logging.getLogger("keelvm")


async def start(folder: Folder, request: Request) -> int:
    """Boot or resume a sandbox, and return its supervisor's pid once the guest is ready.

    After a failure nothing runs, and a sandbox that this call was to create does not exist.
    """
    attempt = _Attempt(folder, request)
    try:
        return await attempt.run()
    except (BootError, CannotRestore, FileNotFoundError) as error:
        if attempt.warm_guest:
            log.warning("making the warm guest again: %s", str(error).partition("\n")[0])
            await in_thread(partial(warm.discard, attempt.warm_guest))
            return await _Attempt(folder, request).run()
        plan = attempt.plan
        intact = plan and (plan.source or folder.paused.exists())
        if plan and plan.restores and intact and isinstance(error, BootError):
            raise cannot_restore(plan.restores, str(error).partition(": ")[2]) from None
        raise


class _Attempt:
    def __init__(self, folder: Folder, request: Request, plan: Plan | None = None) -> None:
        self._folder = folder
        self._request = request
        self._supervisor: Launched | None = None
        self.plan = plan
        self.warm_guest: Path | None = None

    async def run(self) -> int:
        folder = self._folder
        folders.sweep()
        lock = folder.lock()
        is_new = False
        try:
            with ExitStack() as held:
                held.callback(os.close, lock)
                is_new = folder.is_new()
                held.enter_context(store.shared())
                self.plan = self.plan or await self._make_plan(is_new=is_new)
                await in_thread(partial(prepare, folder, self.plan))
                await in_thread(partial(self._launch, lock, self.plan))
            assert self._supervisor
            await self._supervisor.wait_until_ready()
            return self._supervisor.pid
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await self._undo(error, is_new=is_new)
            raise
        finally:
            if self._supervisor:
                self._supervisor.close()

    async def _make_plan(self, *, is_new: bool) -> Plan:
        planning = partial(make_plan, self._folder, self._request)
        plan = await anyio.to_thread.run_sync(planning, abandon_on_cancel=True)
        if is_new and self._request.options.get("warm") and not plan.source:
            self.warm_guest = path = await _warm_guest(plan)
            source = Source(path, snapshots.read(path))
            return plan._replace(machine=source.saved.machine, source=source, restores="warm")
        return plan

    def _launch(self, lock: int, plan: Plan) -> None:
        self._supervisor = launch(self._folder, lock, plan, self._request)

    async def _undo(self, error: BaseException, *, is_new: bool) -> None:
        # An interrupted resume goes on, since its memory may be nowhere else by now.
        resuming = not is_new and self.plan and self.plan.restores
        if self._supervisor and (not resuming or isinstance(error, BootError)):
            await client.stop(self._folder, force=True, only=self._supervisor.pid)
        if is_new:
            with suppress(SandboxError):  # Someone else has started it meanwhile.
                self._folder.remove()


async def _warm_guest(plan: Plan) -> Path:
    """The snapshot of a guest that has booted by this plan, which is made if there is none."""
    config = plan.config
    root_disk = None if config.has_image else stamp(Path(config.source or ""))
    path = warm.path_for(records.FORMAT, plan.machine, plan.files, config.disk_size, root_disk)
    if not warm.is_intact(path):
        # So that many first starts at once boot one guest.
        async with _polled_lock(path.with_name(f".{path.name[:2]}.lock")):
            if not warm.is_intact(path):
                log.warning("booting a guest to keep warm")
                await _make_warm_guest(plan, path)
    return path


async def _make_warm_guest(plan: Plan, path: Path) -> None:
    folder = Folder.named(None)
    await _Attempt(folder, Request({}, purpose="bare"), plan._replace(secrets={})).run()
    try:
        with snapshots.draft() as draft:
            await client.snapshot(folder, draft)
            await in_thread(partial(warm.publish, draft, path))
    finally:
        with anyio.CancelScope(shield=True):
            await client.stop(folder, force=True)
            await in_thread(folder.remove)


@asynccontextmanager
async def _polled_lock(path: Path) -> AsyncIterator[None]:
    with open(path, "a") as file:  # noqa: ASYNC230
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await anyio.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
