"""`Sandbox` and `AsyncSandbox`: a guest, and the VM around it."""

import builtins
import logging
from functools import partial
from typing import Self, Unpack

import anyio

from harness_loader.manifest import HarnessError
from keelvm_build.tools import BuildError
from vsock_rpc import AsyncGuest, Guest, InvalidArgument
from vsock_rpc.client import portal
from vsock_rpc.client.blocking import blocking
from vsock_rpc.client.tasks import Opening

from . import lifecycle
from . import options as vm_options
from .errors import AlreadyRunning, NotRunning, SandboxError
from .home import folders
from .home.folders import Folder
from .listing import SandboxInfo, describe
from .options import VmOptions

log = logging.getLogger("keelvm")


class AsyncSandbox(AsyncGuest):
    """Made by `start` or `connect`, either of which can be awaited or used in `async with`."""

    def __init__(self, folder: Folder, supervisor: int | None = None) -> None:
        super().__init__(folder.address)
        self.name = folder.name
        self._folder = folder
        self._supervisor = supervisor  # Set if this object booted the VM.

    @classmethod
    def start(
        cls, name: str | None = None, *, exist_ok: bool = False, **options: Unpack[VmOptions]
    ) -> Opening[Self]:
        """Boot a sandbox, and return when it is ready.

        With a `name`, its disk and options are kept for the next start, and it runs until it is
        stopped. Without, it is thrown away when stopped, and dies with this process at the
        latest. With `exist_ok`, one that is already running is joined as it is.
        """

        async def start() -> Self:
            vm_options.check(options)
            folder = Folder.named(name)
            while True:
                try:
                    return cls(folder, await lifecycle.boot(folder, options))
                except AlreadyRunning:
                    if not exist_ok:
                        raise
                if await lifecycle.wait_until_ready(folder):
                    return cls(folder)

        async def start_or_explain() -> Self:
            try:
                return await start()
            except (BuildError, HarnessError, InvalidArgument) as error:
                raise SandboxError(str(error)) from None

        return Opening(start_or_explain())

    @classmethod
    def connect(cls, name: str, *, stopped_ok: bool = False) -> Opening[Self]:
        """Join a running sandbox. A stopped one, with `stopped_ok`, can only be removed."""

        async def connect() -> Self:
            folder = Folder.existing(name)
            if not folder.unnamed:  # The sweep could take that very one.
                await anyio.to_thread.run_sync(folders.sweep)
            if not stopped_ok and not await lifecycle.wait_until_ready(folder):
                raise NotRunning(f"sandbox {name!r} is not running")
            return cls(folder)

        return Opening(connect())

    @staticmethod
    async def list() -> builtins.list[SandboxInfo]:
        await anyio.to_thread.run_sync(folders.sweep)
        found = []
        for folder in folders.every():
            try:
                found.append(describe(folder))
            except SandboxError as error:  # One bad sandbox must not hide the others.
                log.warning("%s", error)
        return [info for info in found if info]

    async def stop(self, *, force: bool = False) -> None:
        """Shut the VM down and wait for it. `force` pulls the plug: unsynced writes are lost."""
        await self._stop(force=force)

    async def remove(self) -> None:
        """Stop the VM, and delete the sandbox with its disk."""
        await self._stop(force=True)
        await anyio.to_thread.run_sync(self._folder.remove)

    async def __aexit__(self, *exc_info: object) -> None:
        """Stop the VM only if this object booted it."""
        with anyio.CancelScope(shield=True):
            if self._supervisor:
                await self._stop(force=False, only=self._supervisor)
            else:
                await self.aclose()

    async def _stop(self, *, force: bool, only: int | None = None) -> None:
        try:
            # No one will read a throwaway disk again, so it need not be left clean.
            await lifecycle.stop(self._folder, force=force or self._folder.unnamed, only=only)
        finally:
            await self._link.close(leave=False)
        if self._folder.unnamed:
            await anyio.to_thread.run_sync(self._folder.remove)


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
        """Join a running sandbox. A stopped one, with `stopped_ok`, can only be removed."""
        return cls(portal.call(partial(AsyncSandbox.connect, name, stopped_ok=stopped_ok)))

    @staticmethod
    def list() -> builtins.list[SandboxInfo]:
        return portal.call(AsyncSandbox.list)

    stop = blocking(AsyncSandbox.stop)
    remove = blocking(AsyncSandbox.remove)
