"""Saving the running machine, for a snapshot or for a pause."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from vsock_rpc import internal
from vsock_rpc.internal import in_thread

from ..home import records, snapshots
from ..home.folders import Folder
from ..home.records import Saved
from ..orders import Orders
from ..vmm.machine import MEMORY, STATE, Vmm
from . import gate


class Saver:
    def __init__(
        self, folder: Folder, orders: Orders, vmm: Vmm, set_saving: Callable[[bool], None]
    ) -> None:
        self._folder = folder
        self._orders = orders
        self._vmm = vmm
        self._set_saving = set_saving

    async def snapshot(self, into: Path) -> None:
        async with self._frozen():
            saved = await self._save(into)
            await in_thread(partial(snapshots.copy_disks, self._folder.path, saved, into))
        await self._vmm.compact(into)

    async def pause(self) -> None:
        """Leaves the guest frozen, for the caller to end."""
        with snapshots.draft() as draft:
            async with self._frozen(for_good=True):
                await self._save(draft)
                await self._vmm.compact(draft)
                try:
                    await in_thread(partial(snapshots.publish, draft, self._folder.paused))
                except OSError:
                    # Once that is there, the guest must never write to its disk again.
                    if not self._folder.paused.exists():
                        raise

    async def _save(self, into: Path) -> Saved:
        await self._vmm.save(into)
        saved = Saved(
            config=self._orders.config,
            machine=self._orders.machine,
            sandbox=self._folder.name,
            created=time.time(),
            sizes={name: (into / name).stat().st_size for name in (MEMORY, STATE)},
        )
        records.save(into / snapshots.RECORD, saved)
        return saved

    @asynccontextmanager
    async def _frozen(self, *, for_good: bool = False) -> AsyncIterator[None]:
        """Whatever fails, the guest goes on."""
        async with gate.past() as guest:
            await internal.sync(guest)  # So that the disk alone is whole, too.
        stays = False
        with gate.closed():
            try:
                self._set_saving(True)
                await self._vmm.freeze()
                yield
                stays = for_good
            finally:
                if not stays:
                    await self._go_on()

    async def _go_on(self) -> None:
        try:
            await self._vmm.thaw()
            async with gate.past() as guest:
                if self._orders.configure:
                    await guest.configure()  # Its clock has stood still.
        finally:
            gate.open_up()
            with suppress(OSError):  # A full disk is the likeliest reason to be here.
                self._set_saving(False)
