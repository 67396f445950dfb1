"""Controlling a sandbox's supervisor from outside, safely against other processes that do so."""

import logging
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
from msgspec import structs

from vsock_rpc.internal import Address, in_thread

from ..config import rules
from ..errors import AlreadyRunning, NoSuchSandbox, SandboxError
from ..home import records
from ..home.folders import Folder
from .protocol import DONE, ChangeRules, ControlRequest, Save

log = logging.getLogger("keelvm")

_POLL = 0.02


async def wait_until_ready(folder: Folder) -> bool:
    """Wait out a start or a stop that is under way, and return whether the sandbox then runs."""
    while folder.in_use():
        if (run := folder.run_state()) and run.ready and folder.exists():
            return True
        await anyio.sleep(_POLL)
    return False


async def require_running(folder: Folder) -> None:
    if not await wait_until_ready(folder):
        raise folder.not_running()


async def stop(folder: Folder, *, force: bool, only: int | None = None) -> None:
    """Return once the VM has gone. With `only`, a supervisor with another pid is left alone."""
    signalled = None
    while folder.in_use():
        pid = folder.supervisor_pid()
        if (only or signalled) not in (None, pid) or not folder.exists():
            return
        if pid and not signalled:
            with suppress(ProcessLookupError):
                # The VMM cannot outlive its supervisor.
                os.kill(pid, signal.SIGKILL if force else signal.SIGTERM)
            signalled = pid
        await anyio.sleep(_POLL)
    if signalled and (run := folder.run_state()) and run.forced:
        log.warning("%s did not shut down in time, and was killed", folder.name)


async def remove(folder: Folder) -> None:
    """Kill the VM and delete the sandbox, however often others start it meanwhile."""
    while True:
        await stop(folder, force=True)
        with suppress(AlreadyRunning):
            await in_thread(folder.remove)
            return


async def snapshot(folder: Folder, into: Path) -> None:
    """Have the supervisor fill the empty folder `into` with a snapshot."""
    await send(folder, Save(os.fsencode(into)), "could not be saved")


async def pause(folder: Folder) -> None:
    """Return once the memory is saved and the VM has gone."""
    supervisor = folder.supervisor_pid()
    await send(folder, Save(None), "could not be saved")
    while folder.in_use() and folder.supervisor_pid() == supervisor:  # noqa: ASYNC110
        await anyio.sleep(_POLL)


async def change_rules(folder: Folder, add: Iterable[str] = (), remove: Iterable[str] = ()) -> None:
    """Through the supervisor if there is one, and otherwise in the sandbox's record."""

    def parse() -> ChangeRules:
        rules.require_gateway()
        return ChangeRules(list(map(rules.parse, add)), list(map(rules.parse_name, remove)))

    request = await in_thread(parse)
    while not await wait_until_ready(folder):
        with suppress(AlreadyRunning):
            await in_thread(partial(_change_stored_rules, folder, request))
            return
    await send(folder, request, "could not change its rules")


async def send(folder: Folder, request: ControlRequest, failure: str) -> None:
    """`failure` goes into the error, after the sandbox's name."""
    try:
        with Address("unix", str(folder.control_socket)).endpoint() as path:
            stream = await anyio.connect_unix(str(path))
        async with stream:
            folder.require()  # If it is ours now, it was ours when we connected.
            await stream.send(msgspec.json.encode(request) + b"\n")
            answer = b"".join([piece async for piece in stream])
    except (OSError, anyio.BrokenResourceError):
        answer = b""
    if answer != DONE:
        folder.require()
        reason = answer.decode(errors="replace") or "it has stopped"
        raise SandboxError(f"sandbox {folder.name!r} {failure}: {reason}")


def _change_stored_rules(folder: Folder, request: ChangeRules) -> None:
    folder.require()
    with folder.locked():
        if not (config := folder.config()):
            raise NoSuchSandbox(f"no sandbox is named {folder.name!r}")
        allow = rules.changed(config.allow, request.add, request.remove)
        records.save(folder.config_file, structs.replace(config, allow=allow), durable=True)
