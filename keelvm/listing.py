"""Describing sandboxes and snapshots without entering them."""

from pathlib import Path

from msgspec import Struct

from .home import snapshots
from .home.folders import Folder


class SandboxInfo(Struct, kw_only=True, frozen=True):
    name: str
    state: str  # "starting", "running", "stopping", "paused" or "stopped".
    cpus: int
    memory: int
    disk_size: int
    image: str | None  # The SHA-256 of its file. None with a root disk.
    kernel: str
    privileged: bool
    harnesses: list[str]
    net: str
    allow: list[str]
    secrets: list[str]  # Each NAME@HOST.
    guest_init: str
    lifetime: float | None
    idle_timeout: float | None
    folder: str
    # These are None unless it has a VM.
    address: str | None
    vmm: str | None
    vmm_pid: int | None
    accel: str | None
    ends_at: float | None  # Unix time, if it has a lifetime.


class SnapshotInfo(Struct, kw_only=True, frozen=True):
    name: str
    sandbox: str  # The one that it was taken of.
    created: float  # Unix time.
    size: int  # What its memory and disk take on the host.
    vmm: str
    vmm_version: str
    accel: str


def describe(folder: Folder) -> SandboxInfo | None:
    """None while the sandbox is still being made."""
    if not (config := folder.config()):
        return None
    in_use = folder.in_use()
    run = folder.run() if in_use else None
    resting = "paused" if folder.paused.exists() else "stopped"
    between = "stopping" if run and run.stopping is not None else "starting"
    return SandboxInfo(
        name=folder.name,
        state=resting if not in_use else "running" if run and run.ready else between,
        cpus=config.cpus,
        memory=config.memory,
        disk_size=config.disk_size,
        image=config.image,
        kernel=config.kernel,
        privileged=config.privileged,
        harnesses=list(config.harnesses),
        net=config.net,
        allow=list(map(str, config.allow)),
        secrets=[f"{name}@{host}" for name, hosts in config.secrets.items() for host in hosts],
        guest_init=config.guest_init,
        lifetime=config.lifetime,
        idle_timeout=config.idle_timeout,
        folder=str(folder.path),
        address=folder.address if in_use else None,
        vmm=run.vmm if run else None,
        vmm_pid=run.vmm_pid if run else None,
        accel=run.accel if run else None,
        ends_at=run.ends_at if run else None,
    )


def describe_snapshot(path: Path) -> SnapshotInfo:
    saved = snapshots.read(path)
    return SnapshotInfo(
        name=path.name,
        sandbox=saved.sandbox,
        created=saved.created,
        size=snapshots.space_used(path),
        vmm=saved.machine.vmm,
        vmm_version=saved.machine.version,
        accel=saved.machine.accel,
    )
