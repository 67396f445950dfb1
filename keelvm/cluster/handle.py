"""A sandbox on a cluster: the calls that reach beyond its own node."""

import builtins
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
from msgspec import structs

from vsock_rpc.internal import helper_tasks, uninterrupted

from ..config.generated import VmOptions
from ..errors import SandboxError
from ..home.listing import SandboxInfo
from ..home.records import Lease
from ..hosts.base import Handle, Start
from ..hosts.remote.calls import in_own_thread
from ..hosts.remote.host import RemoteHandle
from ..hosts.verbs import Labels
from . import groups

if TYPE_CHECKING:
    from .host import ClusterHost


class ClusterHandle(RemoteHandle):
    """`group` is its reservation, if this handle has made that. Its node removes it in any case."""

    def __init__(
        self, plain: RemoteHandle, cluster: "ClusterHost", node: str, group: str | None
    ) -> None:
        vars(self).update(vars(plain))
        self.cluster, self.node, self.group = cluster, node, group

    async def describe(self) -> SandboxInfo | None:
        info = await super().describe()
        return info and structs.replace(info, node=self.host.server.authority)

    async def wake(self) -> bool:
        if self.is_throwaway:
            await self.cluster.reserve_again(self)
        return await super().wake()

    async def snapshot(self, name: str, *, replace: bool = False, labels: Labels = {}) -> None:
        if not replace and await self.cluster.has_snapshot(name):
            raise SandboxError(f"there is a snapshot named {name!r} already")
        await super().snapshot(name, replace=replace, labels=labels)

    async def fork(
        self, names: Sequence[str | None], leases: Mapping[str, Lease] = {}
    ) -> builtins.list[Handle]:
        """Fork by way of a snapshot.

        Only this node has that, so copies stay here unless it is full.
        """
        copies: list[Handle] = []

        async def start(name: str | None) -> None:
            request = Start(name, {"snapshot": source}, self.secrets, policy=self.policy)
            copies.append(await self.cluster.start(request._replace(lease=leases.get(name or ""))))

        async def clear_up(*, copies_too: bool) -> None:
            for copy in copies if copies_too else ():
                with suppress(SandboxError):
                    await copy.remove()
            with suppress(SandboxError):
                await self.cluster.remove_snapshot(source)

        source, is_done = f"fork-{os.urandom(8).hex()}", False
        try:
            await super().snapshot(source)
            async with helper_tasks(), anyio.create_task_group() as group:
                for name in names:
                    group.start_soon(start, name)
            is_done = True
        finally:
            await uninterrupted(partial(clear_up, copies_too=not is_done))
        return copies

    async def restore(self, name: str, *, cold: bool) -> None:
        await self.cluster.bring_snapshot(self.node, name)
        await super().restore(name, cold=cold)

    async def assign(self, name: str | None, given: VmOptions) -> Handle:
        if name is None:
            return await super().assign(name, given)
        await self.cluster.rename(self, name)
        named = await super().assign(name, given)
        assert isinstance(named, RemoteHandle)
        self.cluster.forget(self.name)
        return ClusterHandle(named, self.cluster, self.node, self.group)

    async def _remove(self, *, force: bool, patience: float) -> None:
        try:
            await super()._remove(force=force, patience=patience)
            if not self.is_throwaway:
                await in_own_thread(partial(self.cluster.give_up, self.name))
        finally:
            self.cluster.forget(self.name)
            if force and self.group:  # Its node would, but later, and only if it is not lost.
                await uninterrupted(partial(in_own_thread, partial(groups.remove, self.group)))
