"""A server as a host, and a sandbox on it."""

import builtins
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

import anyio

from keelvm_build import cache, store
from keelvm_build.host.files import atomic_write
from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import Address, Server, uninterrupted

from ...config import labels as label_rules
from ...config.generated import VmOptions
from ...errors import HostLost, SandboxError, SandboxRemoved
from ...home import check_name
from ...home.listing import SandboxInfo, SnapshotInfo
from ...home.records import Lease
from ...home.snapshots import LeftOut
from ...tasks import threaded
from ..base import Handle, Host, Start, explained
from ..verbs import Labels, Verb
from . import leases, options, protocol
from .calls import PATIENCE, Caller, Line, in_own_thread
from .options import Encoded
from .protocol import Call

_POLL = 5.0
_BRIEFLY = 2.0  # For a call whose work the end of a lease would do too.


def throwaway_name() -> str:
    return f"tmp-{os.urandom(6).hex()}"


class RemoteHost(Host):
    def __init__(self, server: Server) -> None:
        self.server = server
        self.caller = Caller(server)

    @classmethod
    def at(cls, url: str) -> Self:
        with explained():
            server, path = Server.parse(url)
        if path.strip("/"):
            raise SandboxError(f"a host's URL has no path, so it is just {server}")
        return cls(server)

    async def call(self, *arguments: Any, **keywords: Any) -> Any:
        """As `Caller.call`. A cancel hangs up, at which the server undoes a start or a fork."""
        line = Line()
        try:
            with explained():
                call = partial(self.caller.call, *arguments, **keywords, line=line)
                return await in_own_thread(call)
        except anyio.get_cancelled_exc_class():
            line.cut()
            raise

    async def start(
        self, request: Start, encoded: Encoded | None = None, *, throwaway: str | None = None
    ) -> "RemoteHandle":
        """A cluster has the options `encoded` already, and has chosen a `throwaway`'s name."""
        name = (throwaway or throwaway_name()) if request.name is None else check_name(request.name)
        encoded = encoded or await options.for_start(self, request)
        for digest, path in encoded.sources.items():
            await self.upload(digest, path)
        secrets = options.secret_values(request.options, request.secrets)
        call = Call(
            options=encoded.options,
            secrets=dict(secrets),
            exist_ok=request.exist_ok,
            on_hold=request.on_hold,
            lease=request.lease,
            policy=request.policy,
        )
        [handle] = await self.make(f"/sandboxes/{name}/start", call, [name] * (not request.name))
        handle.secrets, handle.policy = secrets, request.policy
        return handle

    async def make(
        self, path: str, call: object, throwaways: Sequence[str]
    ) -> builtins.list["RemoteHandle"]:
        """A call that starts sandboxes. This process renews the leases of its `throwaways`."""
        for name in throwaways:
            leases.hold(self.server, name, is_started=False)
        try:
            made = await self.call("POST", path, call, list[protocol.Sandbox])
        except BaseException:
            for name in throwaways:
                leases.drop(self.server, name)
            raise
        for name in throwaways:
            leases.hold(self.server, name, is_started=True)
        return [RemoteHandle(self, one) for one in made]

    async def connect(self, name: str, *, stopped_ok: bool) -> "RemoteHandle":
        path, call = f"/sandboxes/{quote(name, safe='')}/connect", Call(stopped_ok=stopped_ok)
        return RemoteHandle(self, await self.call("POST", path, call, protocol.Sandbox))

    async def list(self, labels: Mapping[str, str | None]) -> builtins.list[SandboxInfo]:
        found = await self.call("GET", "/sandboxes", None, builtins.list[SandboxInfo])
        return [info for info in found if label_rules.match(info.labels, labels)]

    async def list_snapshots(self) -> builtins.list[SnapshotInfo]:
        return [*await self.call("GET", "/snapshots", None, builtins.list[SnapshotInfo])]

    async def remove_snapshot(self, name: str) -> None:
        await self.call("DELETE", f"/snapshots/{check_name(name)}")

    async def export_snapshot(self, name: str, path: Path, without: LeftOut | None = None) -> None:
        await self.download(f"/snapshots/{check_name(name)}/archive?without={without or ''}", path)

    async def import_snapshot(self, path: Path, name: str | None, *, trust: bool) -> str:
        query = urlencode({"name": name or "", "trust": "1" * trust})
        await self.call(
            "GET", f"/snapshots/import?{query}"
        )  # A refusal need not wait for the upload.
        from ...home import archives  # Here, to keep `tarfile` out of a mere join.

        contents = await in_own_thread(partial(archives.contents_of, path))
        there = {digest for digest in contents.digests.values() if await self._has(digest)}
        async with threaded(cache.scratch()) as scratch:
            if there - set(contents.left_out.values()):
                await in_own_thread(partial(archives.copy_without, path, scratch / "rest", there))
                path = scratch / "rest"
            return str(await self.call("POST", f"/snapshots/import?{query}", path, str))

    async def renew(self, names: Sequence[str]) -> builtins.list[str]:
        gone = await self.call("POST", "/leases", protocol.Leases([*names]), protocol.Leases)
        return [*gone.names]

    async def download(self, source: str, path: Path) -> None:
        with explained():
            async with threaded(atomic_write(path)) as draft:
                draft.touch(0o600)
                await self.call("GET", source, into=draft)

    async def upload(self, digest: str, path: Path) -> None:
        """Send a file that the server lacks. Of a layered image, only its missing layers go."""
        if not await self._has(digest):
            for layer in await in_own_thread(partial(store.layers, digest)):
                await self.upload(layer, store.path(layer))
            await self.call("PUT", f"/files/{digest}", path)

    async def _has(self, digest: str) -> bool:
        return bool(await self.call("GET", f"/files/{digest}/exists"))


class RemoteHandle(Handle):
    def __init__(self, host: RemoteHost, known: protocol.Sandbox) -> None:
        self.host = host
        self.name, self.identity, self.run = known.name, known.identity, known.run
        self.has_docker = known.has_docker
        self.is_throwaway = bool(protocol.THROWAWAY.fullmatch(known.name))
        self._path = f"/sandboxes/{quote(known.name, safe='')}"
        self._query = urlencode({"identity": known.identity or ""})
        self.address = Address(
            "firecracker", f"{protocol.PREFIX}{self._path}/wire?{self._query}", host.server
        )
        self._saves = 0

    def prepare_client(self, guest: AsyncGuest) -> None:
        internal.tolerate_silence(guest, lambda: self._saves > 0)

    def for_others(self) -> Handle:
        other = copy.copy(self)
        other.run, other.secrets, other._saves = None, {}, 0
        return other

    async def send(self, verb: Verb, arguments: Mapping[str, object]) -> object:
        """Carry out a verb of `Handle`."""
        kind = int | None if verb.starts else verb.signature.return_annotation
        answer = await self._post(verb.word, arguments, kind)
        self.run = answer if verb.starts else self.run
        return answer

    async def describe(self) -> SandboxInfo | None:
        with suppress(SandboxRemoved):
            return await super().describe()
        return None

    async def is_running(self) -> bool:
        with suppress(SandboxRemoved):
            return await super().is_running()
        return False

    async def wait_for_end(self) -> None:
        with suppress(HostLost):
            while await self.is_running():  # noqa: ASYNC110
                await anyio.sleep(_POLL)

    async def wake(self) -> bool:
        if not (is_awake := await super().wake()):
            is_paused = (info := await self.describe()) and info.state == "paused"
            self.absence = f"sandbox {self.name!r} was paused: resume it" if is_paused else None
        elif self.is_throwaway and self.run:  # Its node may have been taken for lost.
            leases.hold(self.host.server, self.name, is_started=True)
        return is_awake

    async def snapshot(self, name: str, *, replace: bool = False, labels: Labels = {}) -> None:
        with self._saving():
            await super().snapshot(check_name(name), replace=replace, labels=labels)

    async def fork(
        self, names: Sequence[str | None], leases: Mapping[str, Lease] = {}
    ) -> builtins.list[Handle]:
        chosen = [throwaway_name() if name is None else check_name(name) for name in names]
        throwaways = [name for name, given in zip(chosen, names, strict=True) if given is None]
        with self._saving():
            copies = await self.host.make(
                f"{self._path}/fork", self._signed({"names": chosen}), throwaways
            )
        for one in copies:
            one.secrets = self.secrets
        return [*copies]

    async def update(self, given: VmOptions, unlabel: Sequence[str] = ()) -> builtins.list[str]:
        encoded = await in_own_thread(partial(options.encode, given))
        for digest, path in encoded.sources.items():
            await self.host.upload(digest, path)
        fields = {"options": encoded.options, "names": unlabel}
        later: builtins.list[str] = await self._post("update", fields, list[str])
        return later

    async def export(self, path: Path) -> None:
        await self.host.download(f"{self._path}/root?{self._query}", path)

    async def stop(self, *, force: bool) -> None:
        if not self.is_throwaway:
            return await super().stop(force=force)
        with suppress(*[HostLost] * bool(self.run)):
            await uninterrupted(partial(self._remove, force=True, patience=_BRIEFLY))
        return None

    async def stop_own_run(self) -> None:
        with suppress(SandboxRemoved):
            await super().stop_own_run()

    async def remove(self, *, force: bool = True) -> None:
        await self._remove(force=force, patience=PATIENCE)

    async def assign(self, name: str | None, given: VmOptions) -> Handle:
        self.secrets = options.secret_values(given, self.secrets)
        fields = {"name": name, "options": options.encode(given).options}
        known = await self._post("assign", fields, protocol.Sandbox)
        if name is None:
            return self
        leases.drop(self.host.server, self.name)
        named = RemoteHandle(self.host, known)
        named.secrets = self.secrets
        return named

    @contextmanager
    def _saving(self) -> Iterator[None]:
        self._saves += 1
        try:
            yield
        finally:
            self._saves -= 1

    async def _remove(self, *, force: bool, patience: float) -> None:
        try:
            await self._post("remove", {"force": force}, patience=patience)
        finally:
            if force:
                leases.drop(self.host.server, self.name)

    async def _post(
        self, verb: str, fields: Mapping[str, object], kind: Any = Any, **keywords: Any
    ) -> Any:
        return await self.host.call(
            "POST", f"{self._path}/{verb}", self._signed(fields), kind, **keywords
        )

    def _signed(self, fields: Mapping[str, object]) -> dict[str, object]:
        own = {"identity": self.identity, "run": self.run, "secrets": dict(self.secrets)}
        return {**fields, **own, "policy": self.policy}
