"""What a cold boot takes: its parts, its machine and its disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import anyio

from keelvm_build import ext4, initramfs
from keelvm_build.host import tools
from keelvm_build.images import making
from keelvm_build.kernels import drivers, kernel
from vsock_rpc.internal import helper_tasks

from . import resolving
from .config import nic
from .config.options import VmOptions
from .errors import SandboxError
from .home import records, store
from .home.folders import Folder
from .home.records import Config
from .vmm import choice
from .vmm.machine import INITRAMFS, KERNEL, ROOT_DISK, Machine

T = TypeVar("T")

ARGUMENTS = ["quiet", "keelvm.init", "keelvm.hold", "keelvm.root=/dev/vda"]
# At random addresses, an emulator has to translate each program anew for each run.
# docs/security.md says what these give up.
_EMULATED = ["norandmaps", "mitigations=off", "init_on_alloc=0", "noreplace-smp", "no_timer_check"]
_EMULATED += ["cryptomgr.notests"]


class Plan(NamedTuple):
    config: Config
    machine: Machine
    files: dict[str, str]  # Digests, by their names in the sandbox's folder.


async def aside(work: Callable[[], T]) -> T:
    """For work that is safe to abandon: it changes the cache and the store, each by a rename."""
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)


async def plan(options: VmOptions, saved: Config | None) -> Plan:
    # First, so that a mistake in the options does not wait for a build.
    config = await aside(partial(resolving.resolve, options, saved))
    network = nic.parse(config.net)
    if config.net == nic.NAT and config.vmm == "firecracker":
        raise SandboxError("Firecracker has no NAT of its own: give it a tap, as in --net tap:tap0")
    vmm = "qemu" if config.net == nic.NAT else config.vmm
    chosen = await aside(partial(choice.choose, vmm, config.accel))
    if config.kernel not in kernel.OURS:
        title = str(options.get("kernel") or "this sandbox's kernel")
        await aside(partial(_check_drivers, title, config, chosen.vmm))
    files: dict[str, str] = {}
    done = anyio.Event()

    async def build() -> None:
        files.update(await aside(partial(_boot_files, config.kernel)))
        done.set()

    async with helper_tasks() as group:
        group.start_soon(build)
        if config.image == "":
            config.image = await aside(lambda: store.add(making.default_image()))
        await done.wait()
    disks = {"image.sqfs": config.image} if config.image else {}
    disks |= {harness_file(name): digest for name, digest in config.harnesses.items()}
    arguments = [*ARGUMENTS, f"keelvm.disks={len(disks)}"]
    if network:
        arguments += network.arguments
    if chosen.accel == "tcg":
        arguments += _EMULATED
    if config.guest_init != "none":
        arguments.append(f"keelvm.guest_init={config.guest_init}")
    if config.privileged:
        arguments.append("keelvm.privileged")
    machine = Machine(
        **chosen._asdict(),
        cpus=config.cpus,
        memory=config.memory,
        read_only_disks=list(disks),
        arguments=arguments,
        nic=network.device if network else None,
    )
    return Plan(config, machine, files | disks)


def harness_file(name: str) -> str:
    return f"harness-{name}.sqfs"  # A manifest's name is safe as a QEMU option.


def furnish(folder: Folder, plan: Plan) -> None:
    """A disk that is there only grows. The guest then fills the room."""
    for name, digest in plan.files.items():
        store.link(digest, folder.path / name)
    config, disk = plan.config, folder.path / ROOT_DISK
    if folder.is_new() and not disk.exists():
        if config.has_image:
            ext4.create(disk, config.disk_size)
        else:
            tools.copy_sparse(config.source or "", disk)
    if disk.stat().st_size < config.disk_size and config != folder.config():
        os.truncate(disk, config.disk_size)
    if folder.is_new():
        records.save(folder.config_file, config, durable=True)


def _check_drivers(title: str, config: Config, vmm: str) -> None:
    needed = [*drivers.FOR_INITRAMFS, *drivers.FOR_VMM[vmm]]
    needed += drivers.FOR_IMAGES if config.has_image else ["SQUASHFS"] * bool(config.harnesses)
    with suppress(FileNotFoundError):  # The store was emptied, and the sandbox has its own link.
        drivers.require(title, drivers.missing_from(store.read(config.kernel)), needed)


def _boot_files(name: str) -> dict[str, str]:
    """Each cold boot takes the installed runtime and, unless it has its own, kernel."""
    built = kernel.find(name) if name in kernel.OURS else None
    runtime = initramfs.initramfs(built.modules if built else ())
    return {KERNEL: store.add(built.elf) if built else name, INITRAMFS: store.add(runtime)}
