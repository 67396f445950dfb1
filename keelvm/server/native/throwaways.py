"""The leases of throwaway sandboxes, which end them when their clients vanish."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio

from ...hosts.base import Host
from ...hosts.remote.protocol import LEASE, THROWAWAY
from ..leases import Expiry, Lease


class _Held:
    def __init__(self, name: str) -> None:
        now = time.time()
        self.lease = Lease(id=name, token="", started=now, timeout=LEASE, ends=now + LEASE)
        self.lock = anyio.Lock()


class Throwaways:
    """Each has an empty file in `folder`. A new server gives each of those a whole new term."""

    def __init__(self, host: Host, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._host = host
        self._folder = folder
        self.held = {path.name: _Held(path.name) for path in folder.iterdir()}
        self.expiry = Expiry(self.held, self._end)

    @asynccontextmanager
    async def starting(self, names: Sequence[str]) -> AsyncIterator[None]:
        """Give leases to the throwaways among `names`. Their terms begin when the block ends."""
        ours = [name for name in dict.fromkeys(names) if THROWAWAY.fullmatch(name)]
        async with AsyncExitStack() as stack:
            for name in ours:
                (self._folder / name).touch()
                if not self.held:  # Otherwise an earlier lease ends first.
                    self.expiry.note_change()
                await stack.enter_async_context(self.held.setdefault(name, _Held(name)).lock)
            stack.callback(self.renew, ours)
            yield

    def renew(self, names: Sequence[str]) -> list[str]:
        """Returns those that have no lease."""
        for name in names:
            if one := self.held.get(name):
                one.lease.ends = time.time() + LEASE
        return [name for name in names if name not in self.held]

    def forget(self, name: str) -> None:
        if self.held.pop(name, None):
            (self._folder / name).unlink(missing_ok=True)

    async def _end(self, one: _Held) -> None:
        await self._host.remove(one.lease.id)
        self.forget(one.lease.id)
