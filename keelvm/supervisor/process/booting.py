"""Bringing a guest from a VMM that has just started to one that is configured.

Saved memory fits its disk only until the guest runs. So a restore does all that can fail first,
then moves the memory out of the sandbox's folder, and only then lets the guest run.
"""

from contextlib import suppress
from functools import partial

import anyio

import vsock_rpc
from keelvm_build.host.files import sync
from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import in_thread

from ... import history
from ...errors import SandboxError
from ...home import snapshots
from ...home.folders import Folder
from ...home.records import SavedMachine
from ...tasks import threaded
from ...vmm.machine import Vmm, VmmRefused
from ..protocol import Launch
from . import console, endpoint

BOOT_TIMEOUT = 300
_DIAL_INTERVAL = 15


async def wait_for_boot(folder: Folder, listening: anyio.Event) -> None:
    """A repair of the disk takes as long as it takes, and the time starts again after it."""
    deadline = anyio.current_time() + BOOT_TIMEOUT
    while anyio.current_time() < deadline:
        # The guest announces itself on the console. In case that is garbled, it is dialled too.
        with anyio.move_on_after(_DIAL_INTERVAL):
            await listening.wait()
            return
        with suppress(vsock_rpc.GuestLost):
            async with vsock_rpc.connect_async(endpoint.DIRECT, timeout=0.1):
                return
        if console.is_repairing(folder):
            deadline = anyio.current_time() + BOOT_TIMEOUT
    raise vsock_rpc.GuestLost(f"the guest did not listen within {BOOT_TIMEOUT} s")


async def run_restored(folder: Folder, vmm: Vmm) -> None:
    """Let a loaded guest run. If it surely has not, the sandbox is still paused afterwards."""
    async with threaded(snapshots.draft(folder)) as draft:
        moved = folder.paused.rename(draft / folder.paused.name)
        try:
            await in_thread(partial(sync, folder.path))
        except OSError:
            moved.rename(folder.paused)
            raise
        try:
            await vmm.thaw()
        except VmmRefused:
            moved.rename(folder.paused)
            raise


async def set_user(guest: AsyncGuest, user: str | None) -> None:
    try:
        await internal.set_user(guest, user)
    except vsock_rpc.Unsupported:
        raise SandboxError(
            "its guest was booted by an older keelvm, and takes a user only after a cold boot"
        ) from None


async def set_up(
    guest: AsyncGuest, folder: Folder, launch: Launch, saved: SavedMachine | None
) -> None:
    """Configure the guest if its purpose asks for that. Only then do services and jobs run."""
    if launch.purpose == "bare":
        return
    if launch.purpose == "visit":
        await internal.freeze_jobs(guest)  # An older keelvm paused them as they ran.
        with suppress(vsock_rpc.UnknownUser, SandboxError):  # Root may be about to mend that.
            await set_user(guest, launch.config.user)
        return
    if launch.purpose == "use" and (launch.config.user or (saved and saved.config.user)):
        await set_user(guest, launch.config.user)
    history.add_event(folder, launch.event)
    forked = bool(saved and saved.forked)
    call = partial(guest.configure, harness_env=launch.harness_env, forked=forked)
    try:
        await call(hostname=folder.hostname if forked or not saved else None)
    except OSError as error:  # An older guest gives up here if its disk is full.
        console.add(folder, f"the hostname is not in /etc: {error}")
        await call()
