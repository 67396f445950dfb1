"""Saving the running machine, for a snapshot or for a pause.

Invariants:
- Memory and disk are saved as of one instant: the guest is frozen for both.
- No client is served between the freeze and the correction of the guest's clock.
- The jobs are saved frozen, so that no copy's job runs before it has entropy of its own.
- A save that fails at any step leaves the guest running, and nothing of the save behind. Only if
  the VMM will not go on does the VM end.
- Once `paused/` exists, the guest never runs again in this VMM, or its disk would move on from the
  saved memory. That folder appears whole, by a rename.

The order: the guest syncs its disk and empties its page cache, clients are held, the VMM freezes, a
snapshot takes the disk, and memory and state are written. Then, unless it is a pause, the VMM
thaws, the clock is set and clients are admitted.
"""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio

from keelvm_build.host.files import sync
from keelvm_build.host.tools import BuildError
from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import in_thread

from ...errors import SandboxError
from ...home import records, snapshots
from ...home.folders import SAVED, Folder
from ...home.records import Waking
from ...vmm import layers
from ...vmm.machine import ROOT_DISK, Vmm, VmmError, VmmRefused
from ..protocol import Launch
from . import endpoint

_RETRY_DELAYS = (0.01, 0.1, 1.0, 4.0)


class CannotContinue(VmmError):
    """The VMM would not let the guest run again after a save. The caller ends it."""


class Saver:
    def __init__(
        self, folder: Folder, launch: Launch, vmm: Vmm, set_saving: Callable[[bool], None]
    ) -> None:
        self._folder = folder
        self._launch = launch
        self._vmm = vmm
        self._set_saving = set_saving

    async def snapshot(self, into: Path) -> None:
        here, machine = self._folder.path, self._launch.machine
        shares = machine.vmm == "qemu" and self._launch.purpose != "bare"
        if base := layers.base_for_merge(here) if shares else None:
            await self._vmm.begin_merge(base)
        try:
            async with self._frozen(is_pause=False):
                if base:
                    await self._vmm.end_merge(keep=True)
                    await in_thread(partial(sync, layers.top(here)))
                if shares:
                    layers.link(await self._freeze_disk(), into)
                else:
                    await in_thread(partial(layers.copy, here, into / ROOT_DISK))
                snapshots.link_fixed_files(here, machine, into)
                await self._save(into, layers.chain(into))
        finally:
            if base:
                await self._vmm.end_merge(keep=False)
        await in_thread(partial(layers.tidy, here))
        await self._vmm.compact(into)

    async def pause(self, *, wakes: Waking | None) -> None:
        """Leaves the guest frozen, for the caller to end."""
        with snapshots.draft(self._folder) as draft:
            async with self._frozen(is_pause=True):
                await self._save(draft, wakes=wakes)
                await self._vmm.compact(draft)
                try:
                    await in_thread(partial(snapshots.publish, draft, self._folder.paused))
                except OSError:
                    # Once that is there, the guest must never write to its disk again.
                    if not self._folder.paused.exists():
                        raise

    async def _freeze_disk(self) -> list[Path]:
        """Have the guest write to a new layer, and return those that it no longer changes."""
        here = self._folder.path
        before = layers.top(here)
        try:
            await self._vmm.write_to(await in_thread(partial(layers.add_top, here)))
        except (OSError, BuildError, VmmRefused):
            if (unused := layers.top(here)) != before:
                unused.unlink()
            raise
        (here / ROOT_DISK).unlink(missing_ok=True)  # It is in `layers/` too, and soon out of date.
        return layers.chain(here)[:-1]

    async def _save(
        self, into: Path, disk: Sequence[Path] = (), *, wakes: Waking | None = None
    ) -> None:
        await self._vmm.save(into)
        launch = self._launch
        saved = snapshots.describe_files(into, self._folder, launch.config, launch.machine, disk)
        saved.wakes = wakes
        records.save(into / SAVED, saved)

    @asynccontextmanager
    async def _frozen(self, *, is_pause: bool) -> AsyncIterator[None]:
        """The guest runs again afterwards, unless it is a pause and the block succeeds."""
        has_jobs = self._launch.purpose != "bare"
        preloaded: list[str] = []
        if self._launch.purpose == "bare":
            from . import preloading  # No other supervisor needs what it imports.

            preloaded = await in_thread(partial(preloading.paths, self._launch))
        async with endpoint.connect_directly() as guest:
            # So that the disk alone is whole, too.
            untouched = self._launch.machine.memory - self._vmm.resident_memory()
            await internal.sync(guest, untouched, preloaded)
            if has_jobs and not is_pause:
                await self._check_disk(guest)
        saved = False
        with endpoint.hold_clients():
            try:
                self._set_saving(True)
                if has_jobs:
                    async with endpoint.connect_directly() as guest:
                        await internal.freeze_jobs(guest)
                await self._vmm.freeze()
                yield
                saved = is_pause
            finally:
                if not saved:
                    await self._resume()

    async def _check_disk(self, guest: AsyncGuest) -> None:
        """An ext4 that has failed takes no write until the next boot, and nor would a copy's."""
        try:  # This needs write access, and changes nothing: there is no such attribute.
            await guest.files.set_xattr("/", "user.keelvm.absent", None, user="0:0")
        except OSError as error:
            if error.errno in (errno.EIO, errno.EROFS):
                cause = self._folder.problem() or "`keelvm console` says why"
                raise SandboxError(
                    f"its disk has failed ({cause}), and so would each copy's. To repair it, "
                    f"stop and start it: `keelvm restart {self._folder.name}`"
                ) from None

    async def _resume(self) -> None:
        try:
            await insist(self._vmm.thaw)
        except VmmError as error:
            lost = "its memory and its running jobs are lost, and its disk is kept"
            raise CannotContinue(f"the guest could not go on, so {lost}: {error}") from None
        try:
            async with endpoint.connect_directly() as guest:
                if self._launch.purpose in ("use", "stop"):
                    await guest.configure()  # Its clock has stood still.
        finally:
            await insist(endpoint.admit_clients)
            with suppress(OSError):  # A full disk is the likeliest reason to be here.
                await insist(partial(self._set_saving, False))


async def insist(step: Callable[[], Awaitable[None] | None]) -> None:
    """Try a step again for a while, if the guest is of no use without it."""
    for delay in (*_RETRY_DELAYS, None):
        try:
            if waiting := step():
                await waiting
            return
        except (OSError, VmmError):
            if delay is None:
                raise
            await anyio.sleep(delay)
