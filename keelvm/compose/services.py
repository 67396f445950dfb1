"""Running commands and copying files in a service, which is a VM itself or a container in one."""

import dataclasses
import os
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vsock_rpc import Result

from ..errors import SandboxError
from ..sandbox import AsyncSandbox

ROOT = "0:0"

_KILLED = 137
_GRACE = 30  # Seconds for `docker exec` itself.
_WITH_TIMEOUT = 'exec "$(PATH=/usr/bin:/bin command -v timeout)" -s KILL "$@"'


class Service(NamedTuple):
    """How to run commands in one service. It fits any copy of the sandbox that was set up."""

    workdir: str
    container: str | None = None  # Its id.
    user: str | None = None
    env: Mapping[str, str] = {}
    limits: Mapping[str, Any] = {}  # Options for each job, where there is no container.

    async def run(
        self,
        box: AsyncSandbox,
        words: Sequence[str],
        *,
        workdir: str | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Result[bytes]:
        """As `box.run`."""
        where: dict[str, Any] = {"workdir": self.path(workdir or ""), "user": user or self.user}
        env = {**self.env, **(env or {})}
        if not self.container:
            return await box.run(words, env=env, timeout=timeout, **where, **self.limits, **options)
        # By `docker exec`, so that it has the container's limits and no more rights.
        flags = [f"--{name}={value}" for name, value in where.items() if value]
        flags += [f"--env={name}={value}" for name, value in env.items()]
        flags += ["--interactive"] * (options.get("input") is not None)
        if timeout:  # The end of `docker exec` would not end the command.
            words = ["/bin/sh", "-c", _WITH_TIMEOUT, "sh", str(timeout), *words]
        command = ["docker", "exec", *flags, self.container, *words]
        done: Result[bytes] = await box.run(
            command, user=ROOT, timeout=timeout and timeout + _GRACE, **options
        )
        is_late = timeout and done.wall_time >= timeout and done.exit_code == _KILLED
        return dataclasses.replace(done, outcome="timed_out") if is_late else done

    async def upload(self, box: AsyncSandbox, source: Path, target: str) -> None:
        """A folder is merged with `target`. All becomes root's."""
        if not self.container:
            return await box.files.upload(source, self.path(target), user=ROOT, sync=False)
        is_folder = os.path.isdir(source)  # noqa: ASYNC240
        parent = posixpath.dirname(target := self.path(target).rstrip("/") or "/")
        await self.run(box, ["mkdir", "-p", parent], user=ROOT, workdir="/")
        async with _scratch(box) as scratch:
            await box.files.upload(
                source, copy := f"{scratch}/{source.name}", user=ROOT, sync=False
            )
            await docker(box, "cp", copy + "/." * is_folder, f"{self.container}:{target}")
        return None

    async def download(
        self, box: AsyncSandbox, source: str, target: Path, expect: Literal["file", "dir"]
    ) -> None:
        """As `box.files.download`."""
        if not self.container:
            return await box.files.download(self.path(source), target, expect=expect, user=ROOT)
        async with _scratch(box) as scratch:
            copy = f"{scratch}/{posixpath.basename(self.path(source).rstrip('/')) or 'root'}"
            await docker(box, "cp", "--follow-link", f"{self.container}:{self.path(source)}", copy)
            return await box.files.download(copy, target, expect=expect, user=ROOT)

    def path(self, path: str) -> str:
        return posixpath.join(self.workdir, path) if path else self.workdir


async def docker(box: AsyncSandbox, *words: str, env: Mapping[str, str] | None = None) -> str:
    done = await box.run(["docker", *words], user=ROOT, env=env, text=True, max_output=16 << 20)
    if done.exit_code:
        raise SandboxError(f"Docker has failed: {(done.stdout + done.stderr)[-4000:].strip()}")
    return done.stdout


@asynccontextmanager
async def _scratch(box: AsyncSandbox) -> AsyncIterator[str]:
    await box.files.mkdir(path := f"/var/tmp/{os.urandom(8).hex()}", user=ROOT)
    yield path
    await box.files.remove(path, recursive=True, user=ROOT)
