"""The ways to start a sandbox: cold, from its own pause, from a snapshot, or warm.

A copy of a snapshot is made as a paused sandbox, and then resumed like any other.
"""

import fcntl
import logging
import os
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec import structs

from harness_loader.image import is_variable
from keelvm_build import disks
from keelvm_build.host.files import stamp
from vsock_rpc.internal import encode_env, in_thread

from . import lifecycle, planning, resolving
from .config.options import HarnessEnv, VmOptions
from .egress import secrets
from .errors import BootError, CannotRestore, SandboxError, cannot_restore
from .home import records, snapshots, warm
from .home.folders import Folder
from .home.records import Config, Saved
from .orders import Orders
from .planning import Plan, aside
from .vmm import choice
from .vmm.machine import Machine

log = logging.getLogger("keelvm")

_NOT_HARDWARE = ("vmm", "accel", "allow", "secrets", "lifetime", "idle_timeout")


class Start:
    def __init__(
        self,
        folder: Folder,
        options: VmOptions,
        snapshot: Path | None = None,
        *,
        exist_ok: bool = False,
        configure: bool = True,
        online: bool = True,
        known_secrets: Mapping[str, str] | None = None,
    ) -> None:
        self._folder = folder
        self._options = options
        self._snapshot = snapshot
        self._exist_ok = exist_ok
        self._configure = configure
        self._online = online and configure
        self._secrets = {**(known_secrets or {}), **secrets.passed(options.get("secrets"))}
        self._restoring: str | None = None  # Whose memory.
        self._warm: Path | None = None

    async def run(self) -> int:
        """Returns the supervisor's pid."""
        try:
            return await lifecycle.boot(self._folder, self._prepare)
        except (BootError, CannotRestore, FileNotFoundError) as error:
            if self._warm:
                log.warning("making the warm guest again: %s", str(error).partition("\n")[0])
                await in_thread(partial(warm.discard, self._warm))
                return await lifecycle.boot(self._folder, self._prepare)
            intact = self._snapshot or self._folder.paused.exists()
            if self._restoring and intact and isinstance(error, BootError):
                raise cannot_restore(self._restoring, str(error).partition(": ")[2]) from None
            raise

    async def _prepare(self) -> Orders:
        env = self._options.get("harness_env") or {}
        orders = await (self._new() if self._folder.is_new() else self._existing())
        await aside(partial(_check_harness_env, self._folder, orders.config, env))
        harness_env = {name: encode_env(values) for name, values in env.items()}
        _check_tap(orders.machine)
        values = secrets.values(orders.config.secrets, self._secrets) if self._online else {}
        return structs.replace(
            orders,
            harness_env=harness_env,
            secrets=values,
            configure=self._configure,
            online=self._online,
        )

    async def _existing(self) -> Orders:
        folder = self._folder
        if self._snapshot and not self._exist_ok:
            raise SandboxError(f"sandbox {folder.name!r} exists, and a snapshot makes a new one")
        self._snapshot = None
        if folder.paused.exists() and not self._options.get("cold"):
            saved = snapshots.read(folder.paused)
            saved.config = folder.config() or saved.config  # Its rules may have changed since.
            return await self._restorable(folder.paused, saved, f"sandbox {folder.name!r}")
        plan = await planning.plan(self._options, folder.config())
        if folder.paused.exists():
            await in_thread(partial(snapshots.remove, folder.paused))
        return await _cold(folder, plan)

    async def _new(self) -> Orders:
        if not (source := self._snapshot):
            plan = await planning.plan(self._options, None)
            if not self._options.get("warm"):
                return await _cold(self._folder, plan)
            self._warm = source = await _warmed(plan)
            saved = structs.replace(snapshots.read(source), config=plan.config)
            await self._copy(source, saved)
            return Orders(config=plan.config, machine=saved.machine)
        saved = snapshots.read(source)
        if self._options.get("cold"):
            plan = await planning.plan(self._options, saved.config)
            await in_thread(partial(snapshots.copy_disks, source, saved, self._folder.path))
            return await _cold(self._folder, plan)
        orders = await self._restorable(source, saved, f"snapshot {source.name!r}")
        await self._copy(source, saved)
        return orders

    async def _restorable(self, path: Path, saved: Saved, title: str) -> Orders:
        config = await aside(partial(resolving.resolve, self._options, saved.config))
        if changed := _hardware_changes(saved.config, config):
            raise cannot_restore(title, f"it was saved with other {' and '.join(changed)}")
        await aside(
            partial(choice.check_restorable, saved.machine, config.vmm, config.accel, title)
        )
        snapshots.check_whole(path, saved, title)
        self._restoring = title
        return Orders(config=config, machine=saved.machine)

    async def _copy(self, source: Path, saved: Saved) -> None:
        def copy() -> None:
            snapshots.copy_disks(source, saved, self._folder.path)
            snapshots.lend_memory(source, saved, self._folder)
            records.save(self._folder.config_file, saved.config, durable=not self._folder.unnamed)

        await in_thread(copy)


async def _cold(folder: Folder, plan: Plan) -> Orders:
    await in_thread(partial(planning.furnish, folder, plan))
    return Orders(config=plan.config, machine=plan.machine)


def _check_harness_env(folder: Folder, config: Config, envs: HarnessEnv) -> None:
    """The guest would refuse these too, but only once its saved memory had been used up."""
    for name, env in envs.items():
        if name not in config.harnesses:
            raise SandboxError(f"there is environment for {name!r}, but no harness of that name")
        if not disks.read_manifest(folder.path / planning.harness_file(name)).command:
            raise SandboxError(f"there is environment for harness {name!r}, but it has no command")
        if not all(is_variable(*map(os.fsdecode, pair)) for pair in env.items()):
            raise SandboxError(f"the environment for harness {name!r} has a bad name or a NUL")


def _check_tap(machine: Machine) -> None:
    """As root, a VMM would make a missing one, which would lead nowhere."""
    if machine.nic and machine.nic.startswith("tap:"):
        name = machine.nic.removeprefix("tap:")
        if name not in (known for _, known in socket.if_nameindex()):
            raise SandboxError(f"there is no tap device {name}: make it with `ip tuntap add`")


def _hardware_changes(old: Config, new: Config) -> list[str]:
    names = [name for name in Config.__struct_fields__ if name not in _NOT_HARDWARE]
    return [name for name in names if getattr(old, name) != getattr(new, name)]


async def _warmed(plan: Plan) -> Path:
    config = plan.config
    root_disk = None if config.has_image else stamp(Path(config.source or ""))
    path = warm.path_for(records.FORMAT, plan.machine, plan.files, config.disk_size, root_disk)
    if not warm.is_sound(path):
        async with _turn(path.with_name(f".{path.name[:2]}.lock")):
            if not warm.is_sound(path):
                log.warning("booting a guest to keep warm")
                await _make_warm(plan, path)
    return path


async def _make_warm(plan: Plan, path: Path) -> None:
    async def prepare() -> Orders:
        return structs.replace(await _cold(folder, plan), configure=False)

    folder = Folder.named(None)
    await lifecycle.boot(folder, prepare)
    try:
        with snapshots.draft() as draft:
            await lifecycle.save(folder, draft)
            await in_thread(partial(warm.publish, draft, path))
    finally:
        with anyio.CancelScope(shield=True):
            await lifecycle.stop(folder, force=True)
            await in_thread(folder.remove)


@asynccontextmanager
async def _turn(path: Path) -> AsyncIterator[None]:
    """So that many first starts at once boot one guest. Polled, to be cancellable."""
    with open(path, "a") as file:  # noqa: ASYNC230
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await anyio.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
