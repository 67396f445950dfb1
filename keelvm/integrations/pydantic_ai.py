"""A workspace backend for pydantic-ai."""

import math
import os
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Unpack

import anyio
from pydantic_ai.workspaces.protocol import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from keelvm import AsyncSandbox, NoSuchSandbox, NotRunning, VmOptions
from vsock_rpc import FileInfo, GuestLost, InvalidArgument

PROVIDER = "keelvm"
MAX_OUTPUT = 16 << 20
IDLE_TIMEOUT = "10m"


class KeelvmWorkspace:
    """A named sandbox, which is started with `options` at first use unless `ref` names one.

    It lasts until `destroy`, so a later run, in any process, can continue in it by its `ref`.
    By default it pauses after ten idle minutes, and the next call wakes it.
    """

    def __init__(self, ref: WorkspaceRef | None = None, **options: Unpack[VmOptions]) -> None:
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"this workspace is {ref.provider}'s, and not {PROVIDER}'s")
        self._ref = ref
        self._user = options.pop("user", None)  # For each call, since it may not exist yet.
        self._options = options
        self._box: AsyncSandbox | None = None
        self._opening = anyio.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> AsyncSandbox:
        """For what a workspace has no call for, such as a snapshot. A stopped one is started."""
        async with self._opening:
            if self._box and self._options.get("mounts"):  # It cannot pause, and may have stopped.
                await (await self._attach(self._box.name)).aclose()
            if not self._box:
                self._box = await (self._attach(self._ref.id) if self._ref else self._create())
            return self._box

    async def aclose(self) -> None:
        """Disconnect. The sandbox goes on."""
        if box := self._box:
            self._box = None
            await box.aclose()

    async def destroy(self) -> None:
        """Delete the sandbox with its files, if there is one."""
        with suppress(NoSuchSandbox):
            if self._ref:
                await (await AsyncSandbox.connect(self._ref.id, stopped_ok=True)).remove()
        await self.aclose()

    async def working_dir(self) -> str:
        async with self._guest() as box:
            done = await box.run(["sh", "-c", "pwd -P"], user=self._user, text=True, check=True)
        return done.stdout.removesuffix("\n")

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a command is a string with shell=True, and otherwise a list")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive finite number or None")
        async with self._guest() as box:
            try:
                done = await box.run(
                    command,
                    env=env,
                    user=self._user,
                    timeout=timeout,
                    text=True,
                    max_output=MAX_OUTPUT,
                )
            except (FileNotFoundError, PermissionError) as error:  # As a shell would have it.
                code = 127 if isinstance(error, FileNotFoundError) else 126
                return CommandResult(exit_code=code, stdout="", stderr=f"{error}\n")
        output = {"stdout": done.stdout, "stderr": done.stderr}
        if done.outcome == "timed_out":
            raise WorkspaceTimeoutError(f"the command was killed after {timeout:g} s", **output)
        if done.truncated:
            problem = f"the command wrote over {MAX_OUTPUT >> 20} MiB: send that to a file"
            raise WorkspaceOutputLimitError(problem, limit=MAX_OUTPUT, **output)
        return CommandResult(exit_code=done.exit_code, **output)

    async def read_bytes(self, path: str) -> bytes:
        async with self._guest() as box:
            return await box.files.read(path, user=self._user)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._guest() as box:
            await box.files.write(path, data, user=self._user)

    async def stat(self, path: str) -> FileEntry:
        async with self._guest() as box:
            return _entry(path, await box.files.stat(path, user=self._user))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._guest() as box:
            found = [info async for info in box.files.list(path, user=self._user)]
        entries = []
        for info in sorted(found, key=lambda info: info.name):
            entries.append(entry := _entry(posixpath.join(path, info.name), info))
            if info.type == "symlink":
                with suppress(OSError):  # It dangles, or loops.
                    entries[-1] = await self.stat(entry.path)
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._guest() as box:
            await box.files.mkdir(path, user=self._user)

    async def remove(self, path: str) -> None:
        if f"{await self.working_dir()}/".startswith(f"{posixpath.normpath(path).rstrip('/')}/"):
            raise ValueError(f"{path} is the working directory, or holds it")
        async with self._guest() as box:
            await box.files.remove(path, recursive=True, user=self._user)

    async def exists(self, path: str) -> bool:
        async with self._guest() as box:
            return await box.files.exists(path, user=self._user)

    async def move(self, src: str, dst: str) -> None:
        async with self._guest() as box:
            await box.files.mkdir(posixpath.dirname(dst), user=self._user)
        if (done := await self.run(["mv", "-fT", "--", src, dst])).exit_code:  # Across disks too.
            raise OSError(done.stderr.strip())

    async def _create(self) -> AsyncSandbox:
        name = f"workspace-{os.urandom(6).hex()}"
        options = self._options | {"wait": False}
        if options.get("idle_timeout") is None:  # No one may come back to destroy it.
            on_idle = options.get("on_idle") or ("stop" if options.get("mounts") else "pause")
            options |= {"idle_timeout": IDLE_TIMEOUT, "on_idle": on_idle}
        box = await AsyncSandbox.start(name, **options)
        self._ref = WorkspaceRef(provider=PROVIDER, id=name)
        if self._options.get("wait", self._options.get("docker")):
            await box.wait_for_services()
        return box

    async def _attach(self, name: str) -> AsyncSandbox:
        try:
            return await AsyncSandbox.connect(name)
        except NoSuchSandbox:
            raise
        except NotRunning:
            return await AsyncSandbox.start(
                name, exist_ok=True, secrets=self._options.get("secrets")
            )

    @asynccontextmanager
    async def _guest(self) -> AsyncIterator[AsyncSandbox]:
        try:
            yield await self.sandbox()
        except (GuestLost, NoSuchSandbox) as error:
            raise WorkspaceUnavailableError(str(error)) from error
        except InvalidArgument as error:
            raise ValueError(str(error)) from error


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size if info.type == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.type == "dir", size=size)
