"""Controlling a sandbox's supervisor from outside, safely against other processes that do so."""

import logging
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec import structs

from vsock_rpc import GuestError, Unsupported, internal
from vsock_rpc.internal import Address, in_thread, uninterrupted

from ..config import rules, rulesets
from ..config.rules import Rule
from ..errors import AlreadyRunning, NoSuchSandbox, SandboxError
from ..home import records, snapshots
from ..home.folders import Folder
from .protocol import DONE, VERSION, ChangeRules, ControlRequest, Save, UpdateLog

log = logging.getLogger("keelvm")

_POLL = 0.02
_PROBE_TIMEOUT = 10


class NoAnswer(SandboxError):
    """The supervisor has gone."""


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
    while True:
        pid = folder.supervisor_pid()
        if not folder.in_use() or only not in (None, pid):
            return
        if pid and _is_supervisor(folder, pid):
            break
        await anyio.sleep(_POLL)  # A start has yet to launch it.
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL if force else signal.SIGTERM)  # The VMM ends with it.
    if force:
        await uninterrupted(partial(_clear_after_kill, folder, pid))
        return
    await _wait_for_end(folder, pid)
    if (run := folder.run_state()) and run.forced:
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
    await _wait_for_end(folder, supervisor)


async def change_rules(
    folder: Folder, added: list[Rule], denied: list[str], offered: list[Rule]
) -> None:
    """Through the supervisor if there is one, and otherwise in the sandbox's record."""

    rules.require_gateway()
    while not await wait_until_ready(folder):
        with suppress(AlreadyRunning):
            await in_thread(partial(_change_stored_rules, folder, added, denied, offered))
            return
    removed = await in_thread(lambda: rulesets.select(config_of(folder).allow, denied))
    await send(folder, ChangeRules(added, removed, offered), "could not change its rules")
    await warn_of_unusable_rules(folder, added)


async def warn_of_unusable_rules(folder: Folder, allow: Iterable[Rule]) -> None:
    """A guest whose memory an older keelvm saved leads only port 443 to the gateway."""
    if not (unusable := next((rule for rule in allow if rule.port != rules.HTTPS_PORT), None)):
        return
    with anyio.move_on_after(_PROBE_TIMEOUT), suppress(GuestError, OSError):
        async with internal.without_pings(folder.address) as guest:
            try:
                await internal.refusals(guest, 0, wait=False)  # The same guests lack this call.
            except Unsupported:
                log.warning(
                    "sandbox %r was booted by an older keelvm, and reaches only port 443: "
                    "%s needs a cold boot, so stop it and start it again, or use --cold",
                    folder.name,
                    unusable.name,
                )


async def update_logs(folder: Folder) -> None:
    """If the sandbox runs, have its logs catch up with the guest."""
    if (run := folder.run_state()) and run.ready:
        with suppress(SandboxError):  # The log is then as complete as it can be.
            await send(folder, UpdateLog(), "could not update its log")


async def send(folder: Folder, request: ControlRequest, failure: str, kind: Any = Any) -> Any:
    """Returns its result, a `kind`. `failure` goes into the error, after the sandbox's name."""
    if (run := folder.run_state()) and run.protocol != VERSION:
        raise SandboxError(
            f"sandbox {folder.name!r} {failure}: another version of keelvm runs it. "
            f"Restart it first, with `keelvm restart {folder.name}`"
        )
    try:
        with Address("unix", str(folder.control_socket)).endpoint() as path:
            stream = await anyio.connect_unix(str(path))
        async with stream:
            folder.require()  # If it is ours now, it was ours when we connected.
            await stream.send(msgspec.json.encode(request) + b"\n")
            answer = b"".join([piece async for piece in stream])
    except (OSError, anyio.BrokenResourceError):
        answer = b""
    if not answer.startswith(DONE):
        folder.require()
        reason = answer.decode(errors="replace") or "it has stopped"
        raise (SandboxError if answer else NoAnswer)(f"sandbox {folder.name!r} {failure}: {reason}")
    return msgspec.json.decode(answer.removeprefix(DONE), type=kind)


def _is_supervisor(folder: Folder, pid: int | None) -> bool:
    return folder.supervisor_pid() == pid and folder.in_use()


async def _wait_for_end(folder: Folder, pid: int | None) -> None:
    while _is_supervisor(folder, pid):  # noqa: ASYNC110
        await anyio.sleep(_POLL)


async def _clear_after_kill(folder: Folder, pid: int) -> None:
    await _wait_for_end(folder, pid)
    with suppress(OSError):  # It may have been half-way through a pause.
        await in_thread(partial(snapshots.drop_drafts, folder))


def _change_stored_rules(
    folder: Folder, added: list[Rule], denied: list[str], offered: list[Rule]
) -> None:
    folder.require()
    with folder.locked():
        config = config_of(folder)
        allow = rulesets.changed(
            config.allow, added, rulesets.select(config.allow, denied), offered
        )
        records.save(folder.config_file, structs.replace(config, allow=allow), durable=True)


def config_of(folder: Folder) -> records.Config:
    if not (config := folder.config()):
        raise NoSuchSandbox(f"no sandbox is named {folder.name!r}")
    return config
