"""This machine as a host."""

import builtins
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from vsock_rpc.internal import in_thread

from ...errors import AlreadyRunning, NoSuchSandbox, SandboxError
from ...home import folders, listing, snapshots
from ...home.folders import Folder
from ...home.listing import SandboxInfo, SnapshotInfo
from ...home.snapshots import LeftOut
from ...start.request import Request
from ...supervisor import client
from ..base import Host, Start, explained
from .handle import LocalHandle, can_wake, start_in


class LocalHost(Host):
    async def start(self, request: Start) -> LocalHandle:
        with explained():
            handle = await _start_or_join(request)
        handle.secrets, handle.policy = request.secrets, request.policy
        handle.has_docker = bool((config := handle.folder.config()) and config.docker)
        return handle

    async def connect(self, name: str, *, stopped_ok: bool) -> LocalHandle:
        folder = Folder.existing(name)
        if not folder.is_throwaway:  # The sweep could take that very one.
            await in_thread(folders.sweep)
        if not (stopped_ok or await client.wait_until_ready(folder) or can_wake(folder)):
            raise folder.not_running()
        return LocalHandle(folder)

    async def list(self, labels: Mapping[str, str | None]) -> builtins.list[SandboxInfo]:
        return await in_thread(partial(listing.all_sandboxes, labels))

    async def list_snapshots(self) -> builtins.list[SnapshotInfo]:
        return await in_thread(listing.all_snapshots)

    async def has_snapshot(self, name: str) -> bool:
        with suppress(SandboxError):  # It is no name.
            return snapshots.path_of(name).exists()
        return False

    async def remove_snapshot(self, name: str) -> None:
        await in_thread(partial(snapshots.remove, snapshots.existing(name)))

    async def export_snapshot(self, name: str, path: Path, without: LeftOut | None = None) -> None:
        from ...home import archives  # Here, to keep `tarfile` out of a mere join.

        with explained():
            await in_thread(partial(archives.export, name, path, without))

    async def import_snapshot(self, path: Path, name: str | None, *, trust: bool) -> str:
        from ...home import archives

        return await in_thread(partial(archives.add, path, name, trust=trust))

    async def renew(self, names: Sequence[str]) -> builtins.list[str]:
        return await in_thread(lambda: [n for n in names if not Folder.named(n).renew_lease()])


async def _start_or_join(start: Start) -> LocalHandle:
    snapshot = start.options.get("snapshot")
    source = None if snapshot is None else snapshots.existing(snapshot)
    request = Request(
        start.options,
        source,
        start.exist_ok,
        secrets=start.secrets,
        on_hold=start.on_hold,
        lease=start.lease,
        policy=start.policy,
    )
    while True:
        try:
            folder = Folder.named(start.name)
            return LocalHandle(folder, await start_in(folder, request))
        except AlreadyRunning:
            if not start.exist_ok:
                raise
        with suppress(NoSuchSandbox):
            if await client.wait_until_ready(folder := Folder.existing(folder.name)):
                return LocalHandle(folder)
