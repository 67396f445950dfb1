"""The cluster as a host: placing a sandbox, and bringing its files to that node."""

import builtins
import random
import threading
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import ray
from msgspec import structs

from keelvm_build.images import bases
from vsock_rpc.internal import helper_tasks, uninterrupted

from ..config.options import BY_NAME
from ..errors import AlreadyRunning, HostLost, NoSuchSandbox, NoSuchSnapshot, SandboxError
from ..home import check_name
from ..home.listing import SandboxInfo, SnapshotInfo
from ..home.snapshots import LeftOut
from ..hosts.base import Handle, Host, Start
from ..hosts.remote import options, protocol
from ..hosts.remote.calls import in_own_thread
from ..hosts.remote.host import RemoteHandle, RemoteHost, throwaway_name
from ..hosts.remote.options import Encoded
from . import claims, groups
from .groups import Reservation
from .handle import ClusterHandle
from .members import Members
from .node import Holding, Wanted

T = TypeVar("T")

_RETRIES = 2  # Of a start whose node is lost.
_joining = threading.Lock()  # Of several threads that call `ray.init` at once, all but one fail.


class _Overtaken(Exception):
    """Another start has claimed the name first."""


class ClusterHost(Host):
    """`address` is Ray's, unless this process has joined a cluster. By default Ray looks for one.

    `cpu_share` is how many of Ray's CPUs a guest's CPU takes.
    """

    def __init__(self, address: str | None, cpu_share: float = 1.0) -> None:
        if not 0.001 <= cpu_share <= 1:
            raise SandboxError(f"cpu_share is from 0.001 to 1, not {cpu_share!r}")
        with _joining:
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

    async def export_snapshot(self, name: str, path: Path, without: LeftOut | None = None) -> None:
        holders = _newest(name, await self._holdings(Wanted(snapshot=check_name(name))))
        await (await self._host(holders[0])).export_snapshot(name, path, without)

    async def import_snapshot(self, path: Path, name: str | None, *, trust: bool) -> str:
        if not (nodes := await in_own_thread(self._members.alive)):
            raise SandboxError("the cluster has no node with CPUs")
        return await (await self._host(random.choice(nodes))).import_snapshot(
            path, name, trust=trust
        )

    async def renew(self, names: Sequence[str]) -> builtins.list[str]:
        async def renewed(host: RemoteHost) -> set[str]:
            return set(names) - set(await host.renew(names))

        known = {self._nodes.get(name) for name in names}
        answers = await self._on_all(renewed, None if None in known else known)
        return list(set(names).difference(*(found for _, found in answers)))

    async def reserve_again(self, handle: ClusterHandle) -> None:
        """A throwaway gives up its reservation when its lease ends, and needs one to wake."""
        info = await handle.describe()
        ask = partial(self._members.call, handle.node)
        if (
            info
            and info.state == "paused"
            and not await in_own_thread(partial(ask, "has_reserved", info.name))
        ):
            resources = {"CPU": info.cpus * self._cpu_share, "memory": info.memory}
            place = await self._reserve(resources, [handle.node], None, must=True, lasts=True)
            await in_own_thread(partial(ask, "reserve", place.group, info.name))
            handle.group = place.group

    def give_up(self, name: str) -> None:
        """Let the name be used again, though the node that has it may come back."""
        claims.drop(check_name(name))

    async def rename(self, handle: ClusterHandle, name: str) -> None:
        """Check that the name is free, and have its reservation follow it."""
        claim = await in_own_thread(partial(claims.find, name))
        take = partial(self._members.call, handle.node, "claim", name, handle.group, claim)
        holdings = await self._holdings(Wanted(sandbox=name))
        if (
            any(held.sandbox for held in holdings.values())
            or await self._starting_on(name, claim, holdings)
            or not await in_own_thread(take)
        ):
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
        is_lasting = not protocol.THROWAWAY.fullmatch(name)
        claim = await in_own_thread(partial(claims.find, name)) if is_lasting else None
        holdings = await self._holdings(wanted) if any(wanted) else {}
        sizes: Any = BY_NAME["cpus"].default, BY_NAME["memory"].default
        arch = plain.get("arch")
        required = [node for node, held in holdings.items() if held.sandbox]
        if not required and (node := await self._starting_on(name, claim, holdings)):
            return await self._join(
                node, request, await self._bring(node, wanted, holdings, encoded)
            )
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
        ask = partial(self._members.call, place.node)
        try:
            await in_own_thread(partial(ask, "reserve", place.group, name))
            take = partial(ask, "claim", name, place.group, claim)
            if is_lasting and not required and not await in_own_thread(take):
                raise _Overtaken
            encoded = await self._bring(place.node, wanted, holdings, encoded)
            host = await self._host(place.node)
            handle = await host.start(
                request, encoded, throwaway=name if request.name is None else None
            )
        except AlreadyRunning:  # By a start that relies on this reservation.
            self._members.tell(place.node, "note_start", place.group)
            raise
        except BaseException as error:
            await uninterrupted(partial(in_own_thread, partial(groups.remove, place.group)))
            if isinstance(error, _Overtaken):
                return await self._start(request, encoded)
            raise
        self._members.tell(place.node, "note_start", place.group)
        return self._adopt(handle, place.node, place.group)

    async def _starting_on(
        self, name: str, claim: claims.Claim | None, holdings: Mapping[str, Holding]
    ) -> str | None:
        """For a name that no node holds: the node on which someone is starting it, if any.

        Raises if it is claimed by a node that does not answer.
        """
        if not claim:
            return None
        if not (node := next((n for n, held in holdings.items() if held.home == claim.home), None)):
            raise HostLost(
                f"sandbox {name!r} is on the node {claim.address}, which is down. If that is for "
                f"good, `Cluster().forget({name!r})` frees the name"
            )
        is_reserved = await in_own_thread(partial(groups.exists, claim.group))
        return node if is_reserved else None

    async def _join(self, node: str, request: Start, encoded: Encoded) -> Handle:
        """Start a sandbox that has its reservation already, so that only its node is asked."""
        return self._adopt(await (await self._host(node)).start(request, encoded), node)

    async def _if_running(
        self, name: str, node: str, request: Start, encoded: Encoded
    ) -> Handle | None:
        host = await self._host(node)
        info = await (await host.connect(name, stopped_ok=True)).describe()
        if not info or info.state == "stopped":
            return None
        return await self._join(node, request, encoded)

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
        self, work: Callable[[RemoteHost], Awaitable[T]], only: Container[str | None] | None = None
    ) -> builtins.list[tuple[RemoteHost, T]]:
        """A node that does not answer is left out."""
        results = []

        async def on(node: str) -> None:
            with suppress(HostLost):
                host = await self._host(node)
                results.append((host, await work(host)))

        async with helper_tasks(), anyio.create_task_group() as group:
            for node in await in_own_thread(self._members.alive):
                if only is None or node in only:
                    group.start_soon(on, node)
        return sorted(results, key=lambda pair: pair[0].server.authority)

    def _adopt(self, handle: RemoteHandle, node: str, group: str | None = None) -> ClusterHandle:
        self._nodes[handle.name] = node
        return ClusterHandle(handle, self, node, group)


def _newest(snapshot: str, holdings: Mapping[str, Holding]) -> builtins.list[str]:
    """The nodes that have the newest snapshot of that name."""
    if not (found := {node: held.snapshot for node, held in holdings.items() if held.snapshot}):
        raise NoSuchSnapshot(f"no node has a snapshot named {snapshot!r}")
    return [node for node, saved in found.items() if saved == max(found.values())]
