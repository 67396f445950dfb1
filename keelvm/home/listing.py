"""Describing sandboxes and snapshots from their files alone."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from msgspec import Struct

from ..config import labels, options
from ..config.generated import ListedOptions
from ..errors import SandboxError
from ..vmm import layers
from ..vmm.machine import Accel, VmmName
from . import folders, snapshots
from .folders import Folder

log = logging.getLogger("keelvm")

T = TypeVar("T")
U = TypeVar("U")


class SandboxInfo(ListedOptions, kw_only=True, frozen=True):
    """A sandbox's state and its remembered options, from `Sandbox.list`.

    `image` is the SHA-256 of the image's file, or None with a root disk. Each of `secrets` is
    NAME@HOST, and each of `ports` is ADDRESS:HOST:GUEST, with the port that was picked while it
    runs. The fields from `address` to `ends_at` are None unless the sandbox has a VM.
    """

    folder: str
    address: str | None
    vmm: VmmName | None
    vmm_pid: int | None
    accel: Accel | None
    ends_at: float | None  # Unix time, if it has a lifetime.
    problem: str | None = None  # What the host found wrong since the last start, such as no space.
    source: str | None = None  # The image as it was named, or the root disk's path.
    parent: str | None = None  # The snapshot or the sandbox that it is a copy of.
    pending: dict[str, Any] = {}  # The options that change at its next boot.
    last_used: float = 0.0  # Unix time of its last job, start or stop.
    created: float = 0.0  # Unix time.
    disk_used: int = 0  # On the host, with the layers that it shares.
    node: str | None = None  # In a cluster, the server that it is on.


class SnapshotInfo(Struct, kw_only=True, frozen=True):
    """A snapshot, and the VMM that it needs, from `Sandbox.list_snapshots`."""

    name: str
    sandbox: str  # The one that it was taken of.
    created: float  # Unix time.
    size: int  # What its memory and disk take on the host.
    vmm: VmmName
    vmm_version: str
    accel: Accel
    memory: int = 0
    net: str = "none"
    dropped: list[str] = []  # What its import has left out.
    labels: dict[str, str] = {}
    has_memory: bool = True  # Without it, copies boot.
    source: str | None = None  # These two are as in `SandboxInfo`.
    parent: str | None = None
    last_used: float = 0.0  # Unix time at which it was last started from.
    options: dict[str, Any] = {}  # Those that its copies get.


def all_sandboxes(wanted: Mapping[str, str | None]) -> list[SandboxInfo]:
    folders.sweep(everywhere=True)
    found = _readable(describe, folders.every())
    return [info for info in found if labels.match(info.labels, wanted)]


def all_snapshots() -> list[SnapshotInfo]:
    return _readable(_describe_snapshot, snapshots.every())


def describe(folder: Folder) -> SandboxInfo | None:
    """None while the sandbox is still being made."""
    if not (config := folder.config()):
        return None
    in_use = folder.in_use()
    run = folder.run_state() if in_use else None
    state: Literal["starting", "running", "stopping", "paused", "stopped"]
    if not in_use:
        state = "paused" if folder.paused.exists() else "stopped"
    elif run and run.ready:
        state = "running"
    else:
        state = "stopping" if run and run.stopping is not None else "starting"
    later = options.to_listed(config.at_next_boot)
    config = config.at_next_boot if state == "stopped" else config
    listed = options.to_listed(config)
    published = {"ports": run.ports} if run and run.ports else {}
    return SandboxInfo(
        name=folder.name,
        state=state,
        **cast(dict[str, Any], listed | published),
        folder=str(folder.path),
        address=folder.address if in_use else None,
        vmm=run.vmm if run else None,
        vmm_pid=run.vmm_pid if run else None,
        accel=run.accel if run else None,
        ends_at=(
            run.ends_at
            or (None if (lease := folder.lease()) and lease.wakes else folder.lease_ends())
        )
        if run
        else None,
        problem=folder.problem(),
        source=config.source or config.image_name,
        parent=config.parent,
        pending={name: value for name, value in later.items() if value != listed[name]},
        last_used=folder.last_used(),
        created=folder.created(),
        disk_used=layers.space_used(folder.path),
    )


def _describe_snapshot(path: Path) -> SnapshotInfo:
    saved = snapshots.read(path)
    return SnapshotInfo(
        name=path.name,
        sandbox=saved.sandbox,
        created=saved.created,
        size=snapshots.space_used(path),
        vmm=saved.machine.vmm,
        vmm_version=saved.machine.version,
        accel=saved.machine.accel,
        memory=saved.config.memory,
        net=saved.config.net,
        dropped=saved.dropped,
        labels=saved.labels,
        has_memory=saved.has_memory,
        source=saved.config.source or saved.config.image_name,
        parent=saved.config.parent,
        last_used=path.stat().st_mtime,
        options=options.to_listed(saved.config),
    )


def _readable(describe: Callable[[T], U | None], items: Iterable[T]) -> list[U]:
    found = []
    for item in items:
        try:
            found.append(describe(item))
        except SandboxError as error:  # One bad record must not hide the others.
            log.warning("%s", error)
    return [info for info in found if info]
