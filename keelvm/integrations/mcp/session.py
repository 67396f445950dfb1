"""The client's sandbox, with its shell and its checkpoints."""

import logging
import os
import re
from contextlib import AsyncExitStack, suppress

import anyio

from keelvm import AsyncSandbox, NoSuchSnapshot, SandboxError, VmOptions
from vsock_rpc import AsyncShell, GuestError

log = logging.getLogger("keelvm")

MAX_CHECKPOINTS = 20

_SNAPSHOT = re.compile(r"mcp-[0-9a-f]{16}")


class Session:
    def __init__(self, name: str | None, options: VmOptions) -> None:
        self.read_so_far: dict[str, int] = {}  # Of each job's output.
        self._name = name
        self._options = options
        self._box: AsyncSandbox | None = None
        self._shell: AsyncShell | None = None
        self._checkpoints: dict[str, tuple[str, dict[str, int]]] = {}
        self._lock = anyio.Lock()  # Held to start the sandbox, save it or take it back.
        self._preparing = anyio.CancelScope()
        self._resources = AsyncExitStack()

    async def prepare(self) -> None:
        """Start it before it is needed, and drop what a killed server has left."""
        with self._preparing:
            try:
                await self.box()
                living = {info.name for info in await AsyncSandbox.list()}
                for info in await AsyncSandbox.list_snapshots():
                    if _SNAPSHOT.fullmatch(info.name) and info.sandbox not in living:
                        await _remove(info.name)
            except (SandboxError, GuestError, OSError) as error:  # The first call tries again.
                log.warning("%s", error)

    async def box(self) -> AsyncSandbox:
        async with self._lock:
            if not self._box:
                opening = AsyncSandbox.start(self._name, exist_ok=True, **self._options)
                self._box = await self._resources.enter_async_context(opening)
            return self._box

    async def shell(self) -> AsyncShell:
        """The session's shell. It has an id, so that it is found again in a checkpoint."""
        box = await self.box()
        self._shell = self._shell or await box.shell("mcp")
        return self._shell

    async def save(self, label: str) -> None:
        box = await self.box()
        async with self._lock:
            if label not in self._checkpoints and len(self._checkpoints) >= MAX_CHECKPOINTS:
                raise ValueError(
                    f"There are {MAX_CHECKPOINTS} checkpoints: use a name again. {self._known()}"
                )
            with anyio.CancelScope(shield=True):  # Or a snapshot could be left that no one knows.
                replaced = self._checkpoints.get(label)
                snapshot = await box.snapshot(f"mcp-{os.urandom(8).hex()}")
                self._checkpoints[label] = snapshot, dict(self.read_so_far)
                if replaced:
                    await _remove(replaced[0])

    async def restore(self, label: str) -> None:
        box = await self.box()
        async with self._lock:
            if label not in self._checkpoints:
                raise ValueError(f"There is no checkpoint {label!r}. {self._known()}")
            with anyio.CancelScope(shield=True):
                snapshot, read_so_far = self._checkpoints[label]
                await box.restore(snapshot)
                self._shell, self.read_so_far = None, dict(read_so_far)

    async def close(self) -> None:
        """Stop the sandbox if we started it, and delete the checkpoints."""
        self._preparing.cancel()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                while self._checkpoints:
                    await _remove(self._checkpoints.popitem()[1][0])
                await self._resources.aclose()

    def _known(self) -> str:
        return f"The checkpoints are: {', '.join(self._checkpoints) or 'none'}."


async def _remove(snapshot: str) -> None:
    with suppress(NoSuchSnapshot):
        await AsyncSandbox.remove_snapshot(snapshot)
