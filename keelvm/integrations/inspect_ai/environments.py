"""What a sample works in: the VM itself, or a container inside it."""

import errno
import os
import re
import shlex
from typing import Any

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
)

from keelvm import AsyncSandbox
from keelvm.compose.services import Service
from vsock_rpc import GuestLost, Result, UnknownUser

_NOT_EXECUTABLE = re.compile(rb"(OCI runtime|timeout:).*ermission denied")
_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EROFS, errno.ENOSPC)


class VmEnvironment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox, service: Service) -> None:
        super().__init__()
        self.box = box
        self._service = service
        self._user = service.user

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        options = {"workdir": cwd, "user": user, "env": env, "timeout": timeout}
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            done = await self._run(cmd, input, limit, **options)
        except (FileNotFoundError, NotADirectoryError, UnknownUser) as error:
            return ExecResult(False, 127, "", f"{error}\n")
        except PermissionError as error:
            if cwd or getattr(error, "operation", None) != "chdir":
                raise
            # The default folder may be one user's home. Docker runs another's command even so.
            return await self.exec(cmd, input, "/", env, user, timeout)
        stdout, stderr = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if done.outcome == "timed_out":
            problem = f"the command was killed after {timeout} s"
            raise SandboxTimeoutError(problem, stdout + stderr, reason="command")
        if done.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr
            )
        return ExecResult(not done.exit_code, done.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self.box.files.write(self._path(file), contents, user=user or self._user, sync=False)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        if len(data := await self._read(self._path(file), limit + 1, user or self._user)) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        flags = ["--user", name] if (name := user or self._user) else []
        return SandboxConnection(
            type="keelvm", command=shlex.join(["keelvm", "shell", self.box.name, *flags])
        )

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: Any, interrupted: bool
    ) -> None:
        await next(iter(environments.values())).box.remove()

    async def _run(
        self, words: list[str], input: str | bytes | None, limit: int, **options: Any
    ) -> Result[bytes]:
        try:
            return await self._service.run(
                self.box, words, input=input, max_output=limit, **options
            )
        except GuestLost as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _read(self, path: str, length: int, user: str | None) -> bytes:
        return await self.box.files.read(path, length=length, user=user)

    def _path(self, path: str) -> str:
        return self._service.path(path)


class ContainerEnvironment(VmEnvironment):
    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._on_file(
            'mkdir -p "${0%/*}/" && cat > "$0"', self._path(file), contents, 0, user
        )

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["keelvm", "exec", "-it", self.box.name, "--", "docker", "exec", "-it"]
        words += [*[f"--user={user}"] * bool(user), self._service.container or "", "sh"]
        return SandboxConnection(type="keelvm", command=shlex.join(words))

    async def _run(
        self, words: list[str], input: str | bytes | None, limit: int, **options: Any
    ) -> Result[bytes]:
        done = await super()._run(words, input, limit, **options)
        if done.exit_code == 126 and _NOT_EXECUTABLE.match(done.stdout + done.stderr):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), words[0])
        return done

    async def _read(self, path: str, length: int, user: str | None) -> bytes:
        script = f'if [ -d "$0" ]; then cat "$0"; else head -c {length} "$0"; fi'  # For its error.
        return await self._on_file(script, path, None, length + 4096, user)

    async def _on_file(
        self, script: str, path: str, input: str | bytes | None, limit: int, user: str | None
    ) -> bytes:
        words = ["/bin/sh", "-c", f"export PATH=/usr/bin:/bin LC_ALL=C; {script}", path]
        if not (done := await self._run(words, input, max(limit, 4096), user=user)).exit_code:
            return done.stdout
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        number = next((n for n in _ERRNOS if os.strerror(n) in said), errno.EIO)
        raise OSError(number, said, path)
