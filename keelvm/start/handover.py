"""Putting to use a throwaway sandbox that was started on hold: for a pool, or for a restore.

It has no time limits and no ports until its supervisor gets an `Assign`. A restore first exchanges
the two folders in one step, which is why a supervisor uses only relative paths. When a throwaway's
owner ends, its supervisor lives on if the folder's name is no longer a throwaway's.
"""

import fcntl
import logging
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec import structs

from keelvm_build import store
from keelvm_build.host.files import sync
from vsock_rpc.internal import in_thread, uninterrupted

from ..config import options, secrets
from ..config.generated import VmOptions
from ..config.policy import Policy
from ..errors import SandboxError
from ..home import records
from ..home.folders import Folder
from ..supervisor import client
from ..supervisor.protocol import Assign
from ..tasks import polled_lock
from .request import Request
from .resolve import resolve
from .run import start

log = logging.getLogger("keelvm")

_POLL = 0.02


async def assign(
    folder: Folder,
    name: str | None,
    given: VmOptions,
    known: Mapping[str, str],
    policy: Policy | None,
) -> Folder:
    """Lay settings over those that it has, and start its time. `known` are the secrets' values.

    With a `name` it becomes a named sandbox. Returns its folder from then on.
    """
    config = resolve(given, client.config_of(folder), policy)
    request = Assign(
        name=name or folder.name,
        config=config,
        secrets=secrets.values(config.secrets, known),
        lifetime=config.lifetime,
        ports=config.ports,
    )
    await client.send(folder, request, "could not be taken")
    if name is None:
        return folder
    async with polled_lock(store.users_lock(), fcntl.LOCK_SH):
        return await in_thread(partial(folder.rename, name))


class Restore:
    """Takes a sandbox back to a snapshot.

    A copy of the snapshot is started beside it, and the two folders swap names in one step. Until
    then the sandbox is untouched, and after that nothing counts as a failure.
    """

    def __init__(self, folder: Folder, known: Mapping[str, str], policy: Policy | None) -> None:
        self._folder, self._policy = folder, policy
        self._known = known
        self._other = Folder.named(None)  # The copy, and after the swap what is thrown away.
        self._assign: Assign | None = None  # Set by the swap.
        self.supervisor: int | None = None  # The new one's `origin`, once it is the sandbox's.

    async def run(self, snapshot: Path, *, cold: bool) -> None:
        request = Request(
            {"cold": cold},
            snapshot,
            secrets=self._known,
            on_hold=True,
            replaces=self._folder,
            policy=self._policy,
        )
        pid = await start(self._other, request)
        try:
            while not self._assign:
                await client.wait_until_ready(self._folder)
                self._folder.require()
                async with (
                    polled_lock(self._folder.disk_lock),
                    polled_lock(store.users_lock(), fcntl.LOCK_SH),
                ):
                    await in_thread(self._try_to_swap)
                await anyio.sleep(0 if self._assign else _POLL)
        finally:
            self.supervisor = (self._assign.origin or pid) if self._assign else None
            await uninterrupted(self._finish)

    def _try_to_swap(self) -> None:
        folder = self._folder
        folder.require()
        if not self._other.is_ready():
            raise self._other.not_running()
        current = client.config_of(folder)  # Its rules may have changed during the start.
        config = structs.replace(client.config_of(self._other), **options.settings_of(current))
        config.pending = current.pending
        records.save(self._other.config_file, config, durable=not folder.is_throwaway)
        lifetime, ports = config.lifetime, config.ports
        old = folder.supervisor_pid() if folder.in_use() else None
        origin = folder.origin() if old else None
        if old and (run := folder.run_state()):
            lifetime, ports = run.ends_at and max(run.ends_at - time.time(), _POLL), run.ports
        values = secrets.values(config.secrets, self._known)
        if folder.replace_with(self._other, current):
            if old and self._other.supervisor_pid() == old and self._other.in_use():
                with suppress(ProcessLookupError):  # At once: no one owns it if we are killed.
                    os.kill(old, signal.SIGKILL)
            self._assign = Assign(
                name=folder.name,
                config=config,
                secrets=values,
                lifetime=lifetime,
                ports=ports,
                origin=origin,
            )

    async def _finish(self) -> None:
        await client.stop(self._other, force=True)  # First, since it may hold the ports.
        if self._assign:
            try:
                await client.send(self._folder, self._assign, "is restored, but not in full")
                await in_thread(partial(sync, self._folder.path.parent))
            except (SandboxError, OSError) as error:
                log.warning("%s", error)
        with suppress(OSError):  # A sweep removes it.
            await client.remove(self._other)
