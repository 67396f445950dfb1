"""`Sandbox`: `AsyncSandbox` for callers that have no event loop."""

import builtins
from functools import partial
from typing import Self, Unpack

from vsock_rpc import Guest
from vsock_rpc.client.blocking import portal
from vsock_rpc.client.blocking.classes import blocking

from .config.options import VmOptions
from .listing import SandboxInfo, SnapshotInfo
from .sandbox import AsyncSandbox


class Sandbox(Guest):
    """Made by `start` or `connect`. Leaving `with` stops the VM only if this object booted it."""

    def __init__(self, inner: AsyncSandbox) -> None:
        super().__init__(inner)
        self.name = inner.name

    @classmethod
    def start(
        cls, name: str | None = None, *, exist_ok: bool = False, **options: Unpack[VmOptions]
    ) -> Self:
        """Boot a sandbox, and return when it is ready. See `AsyncSandbox.start`."""
        return cls(portal.call(partial(AsyncSandbox.start, name, exist_ok=exist_ok, **options)))

    @classmethod
    def connect(cls, name: str, *, stopped_ok: bool = False) -> Self:
        """Join a running sandbox. With `stopped_ok`, also one to resume, export or remove."""
        return cls(portal.call(partial(AsyncSandbox.connect, name, stopped_ok=stopped_ok)))

    @staticmethod
    def list() -> builtins.list[SandboxInfo]:
        return portal.call(AsyncSandbox.list)

    @staticmethod
    def list_snapshots() -> builtins.list[SnapshotInfo]:
        return portal.call(AsyncSandbox.list_snapshots)

    @staticmethod
    def remove_snapshot(name: str) -> None:
        """Sandboxes that were started from it are not affected."""
        portal.call(partial(AsyncSandbox.remove_snapshot, name))

    def fork(self, count: int = 1) -> builtins.list[Self]:
        """Start throwaway copies of this sandbox as it is now: all of them, or none."""
        return [type(self)(inner) for inner in portal.call(partial(self._inner.fork, count))]

    snapshot = blocking(AsyncSandbox.snapshot)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    extend = blocking(AsyncSandbox.extend)
    allow = blocking(AsyncSandbox.allow)
    deny = blocking(AsyncSandbox.deny)
    egress_log = blocking(AsyncSandbox.egress_log)
    export = blocking(AsyncSandbox.export)
    stop = blocking(AsyncSandbox.stop)
    remove = blocking(AsyncSandbox.remove)
