"""What each POST on a sandbox does."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from typing import Any, cast

import msgspec
from msgspec import structs

from keelvm_build import store
from keelvm_build.kernels import kernel

from ...config import rules
from ...config.generated import VmOptions
from ...config.kinds import NamedFile
from ...config.options import BY_NAME, check
from ...errors import NoSuchSandbox, NotOffered, SandboxError, SandboxRemoved
from ...home import check_name
from ...home.keys import Key
from ...home.listing import SandboxInfo, SnapshotInfo
from ...hosts.base import Handle, Start
from ...hosts.remote import protocol
from ...hosts.remote.protocol import LEASE, THROWAWAY, Call, Options
from ...hosts.verbs import VERBS, Verb
from ...sandbox import MAX_FORKS
from ..service import Service
from . import uploads


class Verbs:
    """The calls of one key. It gives and gets names without its own prefix."""

    def __init__(self, service: Service, key: Key) -> None:
        self._service, self._host, self._key = service, service.host, key

    async def do(self, name: str, word: str, body: bytes, *, is_repeat: bool) -> object:
        """`is_repeat` says that an earlier server may have done a part of it."""
        call = msgspec.json.decode(body, type=Call)
        if word == "start":
            return [
                self._describe(await self._start(self._stored(name), call, is_repeat=is_repeat))
            ]
        if word == "connect":
            return self._describe(
                await self._host.connect(self._key.stored(name), stopped_ok=call.stopped_ok)
            )
        try:
            handle = await self.find(name, call.identity)
        except SandboxRemoved as error:
            if word not in ("stop", "remove") or error.__cause__ is None:  # Its name is another's.
                raise
            return None
        handle.run, handle.policy = call.run, call.policy
        self._service.for_client(handle, call.secrets)
        if word == "fork":
            return await self._fork(handle, [*map(self._stored, call.names)], is_repeat=is_repeat)
        if word == "assign":
            return await self._assign(handle, call)
        if word == "update":
            return await handle.update(self._options(call.options), call.names)
        if not (verb := VERBS.get(word)):
            raise SandboxError(f"there is no call {word[:100]!r}")
        arguments = structs.asdict(msgspec.json.decode(body, type=verb.arguments))
        _check_rules(arguments.get("rules", ()))
        if "name" in arguments:
            arguments["name"] = self._stored(arguments["name"])
        may_be_done = word == "snapshot" and is_repeat and not arguments["replace"]
        if may_be_done and await self._host.has_snapshot(arguments["name"]):
            return None
        starts = await _starts(handle, verb)
        room = self._service.room_for(self._key, handle.name, {"snapshot": arguments.get("name")})
        async with room if starts else nullcontext():
            result = await getattr(handle, verb.method)(**arguments)
        if isinstance(result, SandboxInfo):
            return structs.replace(result, name=self._key.shown(result.name))
        return handle.run if verb.starts else result

    async def sandboxes(self) -> list[SandboxInfo]:
        own = (info for info in await self._host.list({}) if self._key.sees(info.name))
        return [structs.replace(info, name=self._key.shown(info.name)) for info in own]

    async def snapshots(self) -> list[SnapshotInfo]:
        own, shown = (
            filter(lambda i: self._key.sees(i.name), await self._host.list_snapshots()),
            self._key.shown,
        )
        return [structs.replace(i, name=shown(i.name), sandbox=shown(i.sandbox)) for i in own]

    async def renew(self, names: Sequence[str]) -> list[str]:
        """Returns those that have no lease."""
        own = [self._stored(name) for name in names if THROWAWAY.fullmatch(name)]
        return [*map(self._key.shown, await self._host.renew(own))]

    async def find(self, name: str, identity: str | None) -> Handle:
        try:
            handle = await self._host.connect(self._key.stored(name), stopped_ok=True)
        except NoSuchSandbox as error:
            raise SandboxRemoved(f"sandbox {name!r} has been removed") from error
        if identity and handle.identity != identity:
            raise SandboxRemoved(
                f"sandbox {name!r} has been removed, and its name is now another's"
            )
        return handle

    async def _start(self, name: str, call: Call, *, is_repeat: bool) -> Handle:
        options, is_throwaway = self._options(call.options), THROWAWAY.fullmatch(name)
        lease = LEASE if is_throwaway else None if self._service.policy else call.lease
        exist_ok = call.exist_ok or is_repeat
        request = Start(name, options, call.secrets, exist_ok, call.on_hold, lease, call.policy)
        async with self._service.room_for(self._key, name, options):
            handle = await self._service.start(request)
        if is_repeat and is_throwaway:
            handle.run = handle.run or 1  # No one else knows the name, so the VM is the client's.
        return handle

    async def _fork(
        self, handle: Handle, names: Sequence[str], *, is_repeat: bool
    ) -> list[protocol.Sandbox]:
        if not 1 <= len(names) <= MAX_FORKS:
            raise SandboxError(f"a fork makes 1 to {MAX_FORKS} copies, not {len(names)}")
        leases = {name: LEASE for name in names if THROWAWAY.fullmatch(name)}
        same = {"memory": info.memory} if (info := await handle.describe()) else {}
        async with AsyncExitStack() as stack:
            for name in names:
                await stack.enter_async_context(self._service.room_for(self._key, name, same))
                if is_repeat and name in leases:
                    await self._host.remove(name)
            return [self._describe(copy) for copy in await handle.fork(names, leases)]

    async def _assign(self, handle: Handle, call: Call) -> protocol.Sandbox:
        if unfit := (given := self._options(call.options)).keys() - {
            "labels",
            "secrets",
            "lifetime",
        }:
            raise SandboxError(f"a sandbox that has started takes no {min(unfit)}")
        named = await handle.assign(call.name and self._stored(call.name), given)
        self._service.admission.rename(handle.name, named.name)
        return self._describe(named)

    def _stored(self, name: str) -> str:
        return check_name(self._key.stored(name))

    def _describe(self, handle: Handle) -> protocol.Sandbox:
        return protocol.Sandbox(
            name=self._key.shown(handle.name),
            identity=handle.identity,
            run=handle.run,
            has_docker=handle.has_docker,
        )

    def _options(self, given: Options | None) -> VmOptions:
        """A request's options as a start takes them. None names a path of the server's."""
        given = given or Options()
        found: dict[str, Any] = check(given.plain)
        for name, value in found.items():
            if name == "image":
                found[name] = self._service.image(str(value))
            elif BY_NAME[name].names == "a snapshot":
                found[name] = self._stored(str(value))
            elif name in ("allow", "secrets", "root_disk", "harnesses"):
                raise SandboxError(f"the option {name} has a field of its own")
            elif BY_NAME[name].names == "a file" and value not in kernel.OURS:
                raise NotOffered(f"the server's operator has not allowed its own files as a {name}")
        for name, digests in given.files.items():
            option = BY_NAME.get(name)
            if not (
                option and option.names == "a file" and (option.kind.repeated or len(digests) == 1)
            ):
                raise SandboxError(f"the option {name[:100]!r} does not take these files")
            if missing := next((d for d in digests if not uploads.has(self._key, d)), None):
                raise SandboxError(f"the file {missing} has not been uploaded")
            paths = [store.path(digest) for digest in digests]
            found[name] = paths if option.kind.repeated else paths[0]
        if given.image_name and "image" in given.files:
            found["image"] = NamedFile(found["image"], given.image_name)
        _check_rules(given.allow or ())
        return cast(VmOptions, found | check({"allow": given.allow, "secrets": given.secrets}))


async def _starts(handle: Handle, verb: Verb) -> bool:
    if verb.word != "wake" or not (info := await handle.describe()) or info.state != "paused":
        return verb.starts
    return info.on_idle == "pause" or bool(THROWAWAY.fullmatch(handle.name))


def _check_rules(given: Sequence[rules.Rule]) -> None:
    if bad := next((rule for rule in given if not rules.is_well_formed(rule)), None):
        raise SandboxError(f"{bad.name[:200]!r} is not a rule's name")
