"""The cluster as a host: placing a sandbox, and bringing its files to that node."""

import builtins
import os
import random
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import ray
from msgspec import structs

from keelvm_build.images import bases
from vsock_rpc.internal import helper_tasks, uninterrupted

from ..config.generated import VmOptions
from ..config.options import BY_NAME
from ..errors import HostLost, NoSuchSandbox, NoSuchSnapshot, SandboxError
from ..home import check_name
from ..home.listing import SandboxInfo, SnapshotInfo
from ..hosts.base import Handle, Host, Start
from ..hosts.remote import leases, options, protocol
from ..hosts.remote.calls import in_own_thread
from ..hosts.remote.host import RemoteHandle, RemoteHost, throwaway_name
from ..hosts.remote.options import Encoded
from . import groups
from .groups import Reservation
from .members import Members
from .node import Holding, Wanted

T = TypeVar("T")

_RETRIES = 2  # Of a start whose node is lost.


class ClusterHost(Host):
    """`address` is Ray's, unless this process has joined a cluster. By default Ray looks for one.

    `cpu_share` is how many of Ray's CPUs a guest's CPU takes.
    """

    def __init__(self, address: str | None, cpu_share: float = 1.0) -> None:
        if not 0.001 <= cpu_share <= 1:
            raise SandboxError(f"cpu_share is from 0.001 to 1, not {cpu_share!r}")
        if not ray.is_initialized():
            ray.init(address=address or "auto", log_to_driver=False)
        self._cpu_share = cpu_share
        self._members = Members()
        self._nodes: dict[str, str] = {}  # Where each sandbox was last seen.

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (None, self._cpu_share)

    async def start(self, request: Start) -> Handle:
        encoded = await options.for_start(self, request)
        # Another node could have only an empty sandbox of that name.
        for _ in range(_RETRIES if request.name is None else 0):
            with suppress(HostLost):
                return await self._start(request, encoded)
        return await self._start(request, encoded)

    async def connect(self, name: str, *, stopped_ok: bool) -> Handle:
        if node := self._nodes.get(check_name(name)):
            with suppress(NoSuchSandbox):
                if node in await in_own_thread(self._members.alive):
                    return self._adopt(
                        await (await self._host(node)).connect(name, stopped_ok=stopped_ok), node
                    )
            self._nodes.pop(name, None)
        for node, held in (await self._holdings(Wanted(sandbox=name))).items():
            if held.sandbox:
                return self._adopt(
                    await (await self._host(node)).connect(name, stopped_ok=stopped_ok), node
                )
        raise NoSuchSandbox(f"no sandbox is named {name!r}")

    async def list(self, labels: Mapping[str, str | None]) -> builtins.list[SandboxInfo]:
        found = await self._on_all(lambda host: host.list(labels))
        return [
            structs.replace(i, node=host.server.authority) for host, infos in found for i in infos
        ]

    async def list_snapshots(self) -> builtins.list[SnapshotInfo]:
        found = [
            info for _, infos in await self._on_all(RemoteHost.list_snapshots) for info in infos
        ]
        return [*{i.name: i for i in sorted(found, key=lambda i: (i.name, i.created))}.values()]

    async def remove_snapshot(self, name: str) -> None:
        async def remove(host: RemoteHost) -> bool:
            with suppress(NoSuchSnapshot):
                await host.remove_snapshot(name)
                return True
            return False

        if not any(was_there for _, was_there in await self._on_all(remove)):
            raise NoSuchSnapshot(f"no snapshot is named {name!r}")

    async def export_snapshot(self, name: str, path: Path) -> None:
        holders = _newest(name, await self._holdings(Wanted(snapshot=check_name(name))))
        await (await self._host(holders[0])).export_snapshot(name, path)

    async def import_snapshot(self, path: Path, name: str | None) -> str:
        if not (nodes := await in_own_thread(self._members.alive)):
            raise SandboxError("the cluster has no node with CPUs")
        return await (await self._host(random.choice(nodes))).import_snapshot(path, name)

    async def keep_alive(self, name: str) -> None:
        handle = await self.connect(name, stopped_ok=True)
        assert isinstance(handle, RemoteHandle)
        leases.hold(handle.host.server, name, is_started=True)

    async def rename(self, handle: "ClusterHandle", name: str) -> None:
        """Check that the name is free, and have its reservation follow it."""
        if any(held.sandbox for held in (await self._holdings(Wanted(sandbox=name))).values()):
            raise SandboxError(f"there is a sandbox named {name!r} already")
        await in_own_thread(partial(self._members.call, handle.node, "alias", handle.name, name))

    async def bring_snapshot(self, node: str, name: str) -> None:
        wanted = Wanted(snapshot=check_name(name))
        await self._bring(
            node, wanted, await self._holdings(wanted), Encoded(protocol.Options(), {})
        )

    def forget(self, name: str) -> None:
        self._nodes.pop(name, None)

    async def _start(self, request: Start, encoded: Encoded) -> Handle:
        name = throwaway_name() if request.name is None else check_name(request.name)
        plain = encoded.options.plain
        image = plain.get("image") if plain.get("image") not in bases.BY_NAME else None
        wanted = Wanted(request.name, plain.get("snapshot"), image, (*encoded.sources,))
        holdings = await self._holdings(wanted) if any(wanted) else {}
        sizes: Any = BY_NAME["cpus"].default, BY_NAME["memory"].default
        arch = plain.get("arch")
        required = [node for node, held in holdings.items() if held.sandbox]
        if required:
            sizes, preferred = holdings[required[0]].sandbox or sizes, required
        elif wanted.snapshot:
            preferred = _newest(wanted.snapshot, holdings)
            saved = holdings[preferred[0]].snapshot
            assert saved
            _, *sizes, arch = saved
        else:
            preferred = [n for n, held in holdings.items() if held.image_digest or held.digests]
        if required and (running := await self._if_running(name, required[0], request, encoded)):
            return running
        cpus, memory = plain.get("cpus", sizes[0]), plain.get("memory", sizes[1])
        resources = {"CPU": cpus * self._cpu_share, "memory": memory}
        lasts = request.on_hold or bool(request.name)
        place = await self._reserve(
            resources, preferred, None if required else arch, must=bool(required), lasts=lasts
        )
        try:
            await in_own_thread(
                partial(self._members.call, place.node, "reserve", place.group, name)
            )
            encoded = await self._bring(place.node, wanted, holdings, encoded)
            host = await self._host(place.node)
            handle = await host.start(
                request, encoded, throwaway=name if request.name is None else None
            )
        except BaseException:
            await uninterrupted(partial(in_own_thread, partial(groups.remove, place.group)))
            raise
        self._members.tell(place.node, "note_start", place.group)
        return self._adopt(handle, place.node, place.group)

    async def _if_running(
        self, name: str, node: str, request: Start, encoded: Encoded
    ) -> Handle | None:
        """One that runs or is paused has its reservation, so its node alone answers the start."""
        host = await self._host(node)
        info = await (await host.connect(name, stopped_ok=True)).describe()
        if not info or info.state == "stopped":
            return None
        return self._adopt(await host.start(request, encoded), node)

    async def _reserve(
        self,
        resources: dict[str, float],
        nodes: Sequence[str],
        arch: str | None,
        *,
        must: bool,
        lasts: bool,
    ) -> Reservation:
        unsuited = await in_own_thread(partial(self._members.unsuited, arch)) if arch else []
        nodes = [node for node in nodes if node not in unsuited]
        given_up = threading.Event()
        reserve = partial(groups.reserve, resources, given_up=given_up, lasts=lasts)
        try:
            found = await in_own_thread(partial(reserve, nodes, waits=must)) if nodes else None
            found = found or await in_own_thread(partial(reserve, (), waits=True, not_on=unsuited))
        except BaseException:
            given_up.set()
            raise
        assert found
        return found

    async def _bring(
        self, node: str, wanted: Wanted, holdings: Mapping[str, Holding], encoded: Encoded
    ) -> Encoded:
        """Have the node fetch from its peers. Returns the options, with what is left to upload."""
        own = holdings.get(node)

        async def fetch(method: str, holders: Sequence[str], *what: object) -> None:
            peer = (await self._host(random.choice(holders))).server
            await in_own_thread(partial(self._members.call, node, method, *what, peer))

        if wanted.snapshot and not (own and own.sandbox):
            holders = _newest(wanted.snapshot, holdings)
            created = (holdings[holders[0]].snapshot or [0])[0]
            if node not in holders:
                await fetch("fetch_snapshot", holders, wanted.snapshot, created)
        sources, given = dict(encoded.sources), encoded.options
        for digest in encoded.sources:
            if holders := [n for n, held in holdings.items() if digest in held.digests]:
                if node not in holders:
                    await fetch("fetch_file", holders, digest)
                del sources[digest]
        named = {n: held.image_digest for n, held in holdings.items() if held.image_digest}
        if named and node not in named:
            peer, digest = next(iter(named.items()))
            await fetch("fetch_file", [peer], digest)
            plain = {key: value for key, value in given.plain.items() if key != "image"}
            given = structs.replace(given, plain=plain, files=given.files | {"image": [digest]})
        return Encoded(given, sources)

    async def _holdings(self, wanted: Wanted) -> dict[str, Holding]:
        return await in_own_thread(partial(self._members.ask_all, "holding", wanted))

    async def _host(self, node: str) -> RemoteHost:
        return await in_own_thread(partial(self._members.host, node))

    async def _on_all(
        self, work: Callable[[RemoteHost], Awaitable[T]]
    ) -> builtins.list[tuple[RemoteHost, T]]:
        """A node that does not answer is left out."""
        results = []

        async def on(node: str) -> None:
            with suppress(HostLost):
                host = await self._host(node)
                results.append((host, await work(host)))

        async with helper_tasks(), anyio.create_task_group() as group:
            for node in await in_own_thread(self._members.alive):
                group.start_soon(on, node)
        return sorted(results, key=lambda pair: pair[0].server.authority)

    def _adopt(self, handle: RemoteHandle, node: str, group: str | None = None) -> "ClusterHandle":
        self._nodes[handle.name] = node
        return ClusterHandle(handle, self, node, group)


class ClusterHandle(RemoteHandle):
    """`group` is its reservation, if this handle has made that. Its node removes it in any case."""

    def __init__(
        self, plain: RemoteHandle, cluster: ClusterHost, node: str, group: str | None
    ) -> None:
        vars(self).update(vars(plain))
        self.cluster, self.node, self.group = cluster, node, group

    async def describe(self) -> SandboxInfo | None:
        info = await super().describe()
        return info and structs.replace(info, node=self.host.server.authority)

    async def snapshot(self, name: str, *, replace: bool = False) -> None:
        if not replace and await self.cluster.has_snapshot(name):
            raise SandboxError(f"there is a snapshot named {name!r} already")
        await super().snapshot(name, replace=replace)

    async def fork(self, names: Sequence[str | None]) -> builtins.list[Handle]:
        """By a snapshot, which only this node has. So copies go elsewhere only if it is full."""
        copies: list[Handle] = []

        async def start(name: str | None) -> None:
            copies.append(await self.cluster.start(Start(name, {"snapshot": source}, self.secrets)))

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

    async def restore(self, snapshot: str, *, cold: bool) -> None:
        await self.cluster.bring_snapshot(self.node, snapshot)
        await super().restore(snapshot, cold=cold)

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
        finally:
            self.cluster.forget(self.name)
            if force and self.group:  # Its node would, but later, and only if it is not lost.
                await uninterrupted(partial(in_own_thread, partial(groups.remove, self.group)))


def _newest(snapshot: str, holdings: Mapping[str, Holding]) -> builtins.list[str]:
    """The nodes that have the newest snapshot of that name."""
    if not (found := {node: held.snapshot for node, held in holdings.items() if held.snapshot}):
        raise NoSuchSnapshot(f"no node has a snapshot named {snapshot!r}")
    return [node for node, saved in found.items() if saved == max(found.values())]
