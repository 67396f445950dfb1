"""Starting a sandbox's supervisor, and waiting until its guest is ready."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO

import anyio
import msgspec

from vsock_rpc.internal import encode_env

from .. import home
from ..errors import BootError
from ..home import records
from ..home.folders import Folder
from ..supervisor.protocol import READY, Launch
from ..vmm import firecracker
from .plan import Plan
from .request import Request


class Launched:
    """A supervisor that has been started, and may still be booting its guest."""

    def __init__(self, folder: Folder, pid: int, report: IO[bytes]) -> None:
        self.pid = pid
        self._folder = folder
        self._report = report

    def close(self) -> None:
        """Stop listening to it. It goes on."""
        self._report.close()

    async def wait_until_ready(self) -> None:
        await anyio.wait_readable(self._report)
        report = os.read(self._report.fileno(), 4096)
        if report != READY:
            with suppress(OSError):
                report = report or self._folder.log_file.read_bytes()[-2000:].strip()
            reason = report.decode(errors="replace") or "its supervisor was killed"
            raise BootError(f"the sandbox did not boot: {reason}")


def launch(folder: Folder, lock: int, plan: Plan, request: Request) -> Launched:
    """The supervisor inherits `lock`, the folder's, and holds it from then on."""
    harness_env = request.options.get("harness_env") or {}
    message = Launch(
        config=plan.config,
        machine=plan.machine,
        purpose=request.purpose,
        harness_env={name: encode_env(values) for name, values in harness_env.items()},
        secrets=plan.secrets,
        lock_fd=lock,
    )
    with ExitStack() as stack:
        if folder.is_throwaway:
            message.owner_fd = os.pidfd_open(os.getpid())
            stack.callback(os.close, message.owner_fd)
        stdin = stack.enter_context(open(os.memfd_create("keelvm-launch"), "w+b"))
        stdin.write(msgspec.json.encode(message))
        stdin.seek(0)
        stderr = stack.enter_context(open(folder.log_file, "wb"))
        inherited = [fd for fd in (message.lock_fd, message.owner_fd) if fd is not None]
        pid, report = _spawn(folder, stdin, stderr, inherited, _environment(message))
    records.save(folder.pid_file, pid)
    return Launched(folder, pid, report)


def _spawn(
    folder: Folder, stdin: IO[bytes], stderr: IO[bytes], fds: Sequence[int], env: dict[str, str]
) -> tuple[int, IO[bytes]]:
    """Returns the supervisor's pid and its stdout."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "keelvm.supervisor"],
        cwd=folder.path,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        pass_fds=fds,
        env=env,
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()  # Or it would stay a zombie.
    assert process.stdout
    return process.pid, process.stdout


def _environment(message: Launch) -> dict[str, str]:
    """The supervisor has another working folder, and its VMM must inherit no secret."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name not in message.config.secrets and value.strip() not in message.secrets.values()
    }
    settings["KEELVM_HOME"] = str(home.root())
    if message.machine.vmm == "firecracker" and (program := firecracker.program()):
        settings["KEELVM_FIRECRACKER"] = program
    return settings
