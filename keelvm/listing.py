"""Describing sandboxes without entering them."""

from msgspec import Struct

from .home.folders import Folder


class SandboxInfo(Struct, kw_only=True, frozen=True):
    name: str
    state: str  # "starting", "running" or "stopped".
    cpus: int
    memory: int
    disk_size: int
    image: str  # The SHA-256 of its file.
    harnesses: list[str]
    folder: str
    # These are None while it is stopped.
    address: str | None
    vmm_pid: int | None
    accel: str | None


def describe(folder: Folder) -> SandboxInfo | None:
    """None while the sandbox is still being made."""
    if not (config := folder.config()):
        return None
    in_use = folder.in_use()
    run = folder.run() if in_use else None
    return SandboxInfo(
        name=folder.name,
        state="stopped" if not in_use else "running" if run and run.ready else "starting",
        cpus=config.cpus,
        memory=config.memory,
        disk_size=config.disk_size,
        image=config.image,
        harnesses=list(config.harnesses),
        folder=str(folder.path),
        address=folder.address if in_use else None,
        vmm_pid=run.vmm_pid if run else None,
        accel=run.accel if run else None,
    )
