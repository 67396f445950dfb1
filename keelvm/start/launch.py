"""Starting a sandbox's supervisor, and waiting until its guest is ready."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO

import anyio
import msgspec

from keelvm_build import cache
from keelvm_build.qemu import named_by
from vsock_rpc.internal import encode_env

from .. import history, home, linux
from ..errors import BootError
from ..home import records
from ..home.folders import Folder, Lock
from ..supervisor.protocol import READY, Fork, Launch
from ..vmm import firecracker
from . import spawning
from .plan import Plan
from .request import Request

_DID_NOT_BOOT = "the sandbox did not boot: "


class BootFailed(BootError):
    """The supervisor has said why, as opposed to having been killed."""

    @property
    def reason(self) -> str:
        return str(self).removeprefix(_DID_NOT_BOOT)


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
        if not report:
            last_words = b""
            with suppress(OSError):
                last_words = self._folder.log_file.read_bytes()[-2000:].strip()
            ending = f": {last_words.decode(errors='replace')}" if last_words else ""
            raise BootError(f"{_DID_NOT_BOOT}its supervisor was killed{ending}")
        if report != READY:
            raise BootFailed(f"{_DID_NOT_BOOT}{report.decode(errors='replace')}")


def launch(folder: Folder, lock: Lock, plan: Plan, request: Request) -> Launched:
    """The supervisor inherits `lock`, the folder's, and holds it from then on."""
    harness_env = request.options.get("harness_env") or {}
    message = Launch(
        name=(request.replaces or folder).name,
        on_hold=request.on_hold,
        config=plan.config,
        machine=plan.machine,
        purpose=request.purpose,
        visitor=request.visitor,
        event=_event(plan, request),
        harness_env={name: encode_env(values) for name, values in harness_env.items()},
        secrets=plan.secrets,
        folder_servers=plan.folder_servers,
        lock_fd=lock.fd,
    )
    with ExitStack() as stack:
        if folder.is_throwaway or request.purpose in ("bare", "visit"):
            message.owner_fd = linux.pidfd_open(os.getpid())
            stack.callback(os.close, message.owner_fd)
        stderr = stack.enter_context(open(folder.log_file, "wb"))
        inherited = [fd for fd in (message.lock_fd, message.owner_fd) if fd is not None]
        pid, stdin, report = _spawn(folder, stderr, inherited, plan.config.has_gateway)
    # It does nothing without its message, so it never runs a VM that others could not signal.
    with suppress(BrokenPipeError), stdin:
        try:
            records.save(folder.pid_file, pid)
        except OSError:
            report.close()
            raise
        lock.hand_over()
        pairs = [[*map(os.fsencode, pair)] for pair in _environment(message).items()]
        stdin.write(msgspec.json.encode(pairs) + b"\n" + msgspec.json.encode(message) + b"\n")
    return Launched(folder, pid, report)


def _event(plan: Plan, request: Request) -> str:
    if request.replaces and request.snapshot:
        return f"{history.RESTORED} to the snapshot {home.without_owner(request.snapshot.name)}"
    if request.snapshot and plan.source:
        return f"started as a copy of {plan.config.parent}"
    return "resumed" if plan.restores and not plan.source else history.BOOTED


def _spawn(
    folder: Folder, stderr: IO[bytes], fds: Sequence[int], has_gateway: bool
) -> tuple[int, IO[bytes], IO[bytes]]:
    """Returns the supervisor's pid, stdin and stdout."""
    request = msgspec.json.encode(Fork(bytes(folder.path.absolute()), [0, 1, 2, *fds], has_gateway))
    with ExitStack() as ours, ExitStack() as theirs:
        stdin, message = _pipe(theirs, ours)
        report, stdout = _pipe(ours, theirs)
        pid = spawning.get_ready().fork(
            request, [stdin.fileno(), stdout.fileno(), stderr.fileno(), *fds]
        )
        ours.pop_all()
    return pid, message, report


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    """Each end is closed with the stack that is given for it."""
    read, write = os.pipe()
    return reader.enter_context(open(read, "rb")), writer.enter_context(open(write, "wb"))


def _environment(message: Launch) -> dict[str, str]:
    """The supervisor has another working folder, and what it runs must inherit no secret."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name not in message.config.secrets and value.strip() not in message.secrets.values()
    }
    settings |= {"KEELVM_HOME": str(home.root()), "KEELVM_CACHE": str(cache.folder())}
    if message.machine.vmm == "firecracker" and (program := firecracker.program()):
        settings["KEELVM_FIRECRACKER"] = program
    if message.machine.vmm == "qemu" and (program := named_by("KEELVM_QEMU")):
        settings["KEELVM_QEMU"] = program
    return settings
