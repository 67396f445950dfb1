"""The one way in which a server's clients start sandboxes, whichever API they call."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from keelvm_build.images import bases, references
from vsock_rpc.internal import in_thread

from ..config import secrets
from ..config.generated import VmOptions
from ..config.options import BY_NAME, to_stored
from ..config.policy import Policy
from ..errors import NoSuchSandbox, NotOffered
from ..home import folders
from ..home.keys import Key
from ..hosts.base import Handle, Host, Start
from .admission import Admission

_SWEEP_INTERVAL = 60
_DEFAULT_MEMORY: Any = BY_NAME["memory"].default


class Offer(NamedTuple):
    """What the operator's flags say."""

    options: VmOptions = {}  # Also those of each of E2B's sandboxes.
    images: Mapping[str, str] = {}  # By the names that clients use.
    registries: Sequence[str] = ()
    imports: bool = False
    max_sandboxes: int = 1 << 20


class Service:
    """Starts sandboxes for both APIs. With no `offer`, as on a Ray node, clients get anything."""

    def __init__(self, host: Host, offer: Offer | None) -> None:
        self.host = host
        self.offer = offer or Offer(imports=True)
        self.policy = Policy.of(offer.options) if offer else None
        self.admission = Admission(host, self.offer.max_sandboxes)

    async def run(self) -> None:
        """Delete the sandboxes whose leases have ended, as any listing does too."""
        await self.admission.count_running()
        while True:
            await anyio.sleep(_SWEEP_INTERVAL)
            await in_thread(partial(folders.sweep, everywhere=True))

    @asynccontextmanager
    async def room_for(
        self, key: Key, name: str, options: Mapping[str, Any]
    ) -> AsyncIterator[None]:
        """Hold a place, within the key's limits, while the block starts that sandbox."""
        memory = 0 if key.max_memory is None else await self._memory(name, options)
        async with self.admission.room_for(name, key, memory):
            yield

    async def start(self, request: Start) -> Handle:
        """The caller holds a place for it, from `room_for`."""
        values, policy = self._secrets(request.secrets), self.policy or request.policy
        return await self.host.start(request._replace(secrets=values, policy=policy))

    def for_client(self, handle: Handle, values: Mapping[str, str] = {}) -> Handle:
        """Hold what the handle does to the policy. `values` are those of the client's secrets."""
        handle.secrets, handle.policy = self._secrets(values), self.policy or handle.policy
        return handle

    def image(self, name: str) -> str:
        """What to start or to build on, for a name that a client gives."""
        if name in self.offer.images:
            return self.offer.images[name]
        if name in bases.BY_NAME or not self.policy:
            return name
        pulled = f"docker://{references.full_name(name)}"
        if references.is_reference(pulled) and references.is_among(pulled, self.offer.registries):
            return pulled
        offered = ", ".join([*bases.BY_NAME, *self.offer.images])
        raise NotOffered(
            f"the server offers only {offered} and what its --registry allows, "
            f"and not {name[:200]!r}"
        )

    async def _memory(self, name: str, options: Mapping[str, Any]) -> int:
        """The most that it may have after a start or a restore with these options."""
        info, saved = None, list[int]()
        with suppress(NoSuchSandbox):
            info = await (await self.host.connect(name, stopped_ok=True)).describe()
        if snapshot := options.get("snapshot"):
            saved = [one.memory for one in await self.host.list_snapshots() if one.name == snapshot]
        asked: Any = to_stored({"memory": options.get("memory")}).get("memory")
        kept = [info.memory] if info and not (asked and info.state == "stopped") else []
        kept += [info.pending["memory"]] if info and "memory" in info.pending else []
        return int(max([*kept, *([asked] if asked else saved)], default=_DEFAULT_MEMORY))

    def _secrets(self, given: Mapping[str, str]) -> secrets.Complete:
        names = self.policy.offered.secrets if self.policy else ()
        return secrets.Complete({n: os.environ[n] for n in names if n in os.environ} | {**given})
