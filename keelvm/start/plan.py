"""Deciding how a sandbox is to start, and checking that it can.

This may build parts and add them to the store, but it leaves the sandbox's folder alone. So a
mistake in the options costs nothing, and the work can be abandoned at any point.
"""

import logging
import os
import shutil
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from harness_loader.image import is_variable
from harness_loader.manifest import HarnessError
from keelvm_build import accel, disks, initramfs, layered, store
from keelvm_build.images import bases, making, stacking
from keelvm_build.kernels import drivers, kernel
from keelvm_build.qemu import series
from vsock_rpc.internal import format_size

from .. import home
from ..config import nic, options, ports, proxy, secrets
from ..config.generated import VmOptions
from ..errors import NotRunning, SandboxError, cannot_restore
from ..home import keys, snapshots
from ..home.folders import Folder
from ..home.records import Config, SavedMachine
from ..vmm import choice
from ..vmm.machine import IMAGE, INITRAMFS, KERNEL, MEMORY, Machine, layer_file
from . import mounting, privileged
from .request import Request
from .resolve import UNBUILT, resolve

log = logging.getLogger("keelvm")

ARGUMENTS = ["quiet", "keelvm.init", "keelvm.hold", "keelvm.root=/dev/vda"]
# Linux would keep tens of MB of freed pages for each CPU, and never report them to the host.
_FEW_SPARE_PAGES = "sysctl.vm.percpu_pagelist_high_fraction=512"


class Source(NamedTuple):
    """A snapshot that a new sandbox is copied from."""

    path: Path
    saved: SavedMachine
    # Whether copies rest on its disk. A warm guest's is next to empty, so each gets a raw one.
    is_shared: bool = True
    is_anothers: bool = False  # Another key's sandboxes may have its memory, so none is shared.


class Plan(NamedTuple):
    config: Config
    machine: Machine
    files: dict[str, str] = {}  # For a cold boot: digests in the store, by their names in the VM.
    source: Source | None = None
    restores: str | None = None  # Whose memory is loaded, for messages. None for a cold boot.
    secrets: dict[str, str] = {}
    folder_servers: list[list[str]] = []


def make_plan(folder: Folder, request: Request) -> Plan:
    """The caller holds the folder's lock."""
    if folder.is_new() and request.resume_only:
        raise folder.not_running()
    try:
        plan = _new(folder, request) if folder.is_new() else _existing(folder, request)
        _check_harness_env(folder, plan, request.options)
    except HarnessError as error:
        raise SandboxError(str(error)) from None
    _check_tap(plan.machine)
    if request.purpose != "use":
        return plan
    if not request.on_hold:
        _check_ports(plan.config)
    if plan.config.host_proxy:
        proxy.from_environment()  # The supervisor inherits the variables, and reads them itself.
    return plan._replace(secrets=secrets.values(plan.config.secrets, request.secrets))


def _new(folder: Folder, request: Request) -> Plan:
    if not request.snapshot:
        return cold_plan(request, None)
    source = Source(request.snapshot, snapshots.read(request.snapshot))
    is_fork = source.path.name.startswith(".")
    title = f"sandbox {source.saved.sandbox!r}" if is_fork else f"snapshot {source.path.name!r}"
    snapshots.check_disks(source.path, source.saved, title)
    config = source.saved.config
    _check_arch(request.options.get("arch"), config, title)
    parent = home.without_owner(source.saved.sandbox if is_fork else source.path.name)
    config = structs.replace(config, ports=ports.not_fixed(config.ports), parent=parent)
    if request.replaces and (current := request.replaces.config()):
        _check_arch(current.arch, config, title)
        config = structs.replace(config, **options.settings_of(current))
    if request.options.get("cold") or not source.saved.has_memory:
        plan = cold_plan(request, config, source.path)
    else:
        saved = structs.replace(source.saved, config=config)
        plan = _restore(request, source.path, saved, title)
    owner = home.owner_of(source.saved.sandbox if is_fork else source.path.name)
    return plan._replace(source=source._replace(is_anothers=owner != owner_of(folder, request)))


def owner_of(folder: Folder, request: Request) -> str | None:
    """The name of the sandbox's key. None if it waits in a pool, from which any key may take it."""
    owner = home.owner_of((request.replaces or folder).name)
    is_open = request.on_hold and not (owner or request.replaces) and keys.every()
    return None if is_open else owner


def _existing(folder: Folder, request: Request) -> Plan:
    if not (config := folder.config()):
        raise SandboxError(f"{folder.config_file} is missing; the disk is left as it is")
    if request.snapshot and not request.exist_ok:
        raise SandboxError(f"sandbox {folder.name!r} exists, and a snapshot makes a new one")
    title = f"sandbox {folder.name!r}"
    _check_arch(request.options.get("arch"), config, title)
    is_paused = folder.paused.exists()
    if request.resume_only and not is_paused:
        raise NotRunning(f"sandbox {folder.name!r} is not paused")
    if not is_paused or request.options.get("cold"):
        is_changed = request.purpose == "use"
        return cold_plan(request, config.at_next_boot if is_changed else config, folder.path)
    if request.purpose == "visit":
        _check_room_to_pause_again(folder)
    # With the sandbox's own record, since its rules may have changed during the pause.
    saved = structs.replace(snapshots.read(folder.paused), config=config)
    snapshots.check_disks(folder.path, saved, title)
    return _restore(request, folder.paused, saved, title)


def _check_room_to_pause_again(folder: Folder) -> None:
    """The saved memory is used up by then, so a failure would lose it."""
    needed = 2 * (folder.paused / MEMORY).stat().st_blocks * 512 + (64 << 20)
    if shutil.disk_usage(folder.path).free < needed:
        raise SandboxError(
            f"sandbox {folder.name!r} is paused, and saving its memory again afterwards takes "
            f"{format_size(needed)} of free disk: make room, or resume it"
        )


def _check_arch(asked: str | None, stored: Config, title: str) -> None:
    """Refuse another architecture, even for a cold boot: the disk holds programs."""
    if asked and asked != stored.arch:
        raise SandboxError(f"{title} is for {stored.arch}, and cannot run as {asked}")


def _restore(request: Request, path: Path, saved: SavedMachine, title: str) -> Plan:
    config = resolve(request.options, saved.config, request.policy)
    if changed := options.hardware_changes(saved.config, config):
        raise cannot_restore(title, f"it was saved with other {' and '.join(changed)}")
    machine = choice.check_restorable(saved.machine, config.vmm, config.accel, title)
    snapshots.check_memory(path, saved, title)
    machine = structs.replace(machine, may_share=config.kernel in kernel.OURS)
    return Plan(config, machine, restores=title)


def cold_plan(request: Request, stored: Config | None, holder: Path | None = None) -> Plan:
    """`holder` is the folder of the sandbox or the snapshot that is `stored`."""
    given, is_visit = request.options, request.purpose == "visit"
    config = resolve(given, stored, request.policy)  # First: a mistake need not wait for a build.
    arch, network = config.architecture, None if is_visit else nic.parse(config.net)
    if config.net == nic.NAT and config.vmm == "firecracker":
        raise SandboxError("Firecracker has no NAT of its own: give it a tap, as in --net tap:tap0")
    if has_mounts := bool(config.mounts) and (not is_visit or mounting.are_there(config)):
        mounting.check(config, given)
    has_layered_harness = any(map(store.layers, config.harnesses.values()))
    needs_qemu = config.net == nic.NAT or config.mounts or has_layered_harness
    chosen = choice.choose("qemu" if needs_qemu else config.vmm, config.accel, arch)
    if chosen.accel == "tcg" and config.accel == "auto" and not arch.is_foreign:
        _note_emulation()
    if config.kernel not in kernel.OURS:
        _check_drivers(str(given.get("kernel") or "this sandbox's kernel"), config, chosen.vmm)
    building = _in_background(lambda: _boot_files(config))  # Both may take minutes at first.
    if config.image == UNBUILT:
        config.image = store.add(making.base_image(bases.BY_NAME[config.source or ""], arch))
    if config.image and chosen.vmm != "qemu":  # The bytes are the same, so its disk still fits.
        config.image = stacking.joined(config.image)
    disks = {IMAGE: config.image} if config.image else {}
    disks |= {_harness_file(name): digest for name, digest in config.harnesses.items()}
    reporting = f"page_reporting.page_reporting_order={chosen.reporting_order(config.memory)}"
    more_disks, more_arguments = privileged.extras(config) if config.is_privileged else ({}, [])
    disks |= more_disks
    image_layers = _image_layers(disks, holder)
    arguments = [
        *ARGUMENTS,
        _FEW_SPARE_PAGES,
        reporting,
        f"keelvm.disks={len(disks)}",
        *more_arguments,
    ]
    if network:
        arguments += network.arguments
    if has_mounts:
        arguments.append(mounting.kernel_argument(config))
    if chosen.accel == "tcg":
        arguments += [*kernel.EMULATED, *arch.board.emulated_arguments]
        if series(chosen.version) < (8, 0):
            arguments += arch.board.qemu_7_arguments
    if config.guest_init != "none" and not is_visit:
        arguments.append(f"keelvm.guest_init={config.guest_init}")
    if config.has_gateway and not is_visit:  # So a warm guest has the slow part behind it.
        arguments.append("keelvm.egress")
    machine = Machine(
        **chosen._asdict(),
        arch=arch.name,
        machine_type=arch.board.type,
        cpu_features=accel.cpu_features() if chosen.accel == "kvm" else [],
        cpus=config.cpus,
        memory=config.memory,
        read_only_disks=list(disks),
        image_layers=image_layers,
        arguments=arguments,
        nic=network.device if network else None,
        balloon=chosen.takes_free_pages_back,
        may_share=config.kernel in kernel.OURS,
    )
    servers = mounting.servers(config) if has_mounts else []
    files = building.result() | disks | {layer_file(digest): digest for digest in image_layers}
    return Plan(config, machine, files, folder_servers=servers)


def _image_layers(disks: dict[str, str], holder: Path | None) -> list[str]:
    found: list[str] = []
    for name, digest in disks.items():
        is_lost = not store.use(digest)  # The store was emptied, but each user has its own link.
        found += layered.layers(holder / name if holder and is_lost else store.path(digest))
    return list(dict.fromkeys(found))


def _note_emulation() -> None:
    """Warn of emulation once for each KEELVM_HOME, since it holds for every boot there."""
    with suppress(OSError):
        (home.root() / ".emulation-noted").touch(exist_ok=False)
        problem = accel.kvm_problem()
        log.warning("using emulation, which is slower than KVM: %s (said once)", problem)


def _in_background(work: Callable[[], dict[str, str]]) -> Future[dict[str, str]]:
    """An executor's thread would keep an interrupted program from exiting until it is done."""
    future: Future[dict[str, str]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _harness_file(name: str) -> str:
    return f"harness-{name}.sqfs"  # A manifest's name is safe as a QEMU option.


def _boot_files(config: Config) -> dict[str, str]:
    """Each cold boot takes the installed runtime and, unless the sandbox has its own, kernel."""
    arch = config.architecture
    built = kernel.find(name, arch) if (name := config.kernel) in kernel.OURS else None
    devices = built.devices if built and config.is_privileged else ()
    runtime = initramfs.initramfs([*built.modules, *devices] if built else (), arch)
    return {KERNEL: store.add(built.file) if built else name, INITRAMFS: store.add(runtime)}


def _check_drivers(title: str, config: Config, vmm: str) -> None:
    needed = [*drivers.FOR_INITRAMFS, *drivers.for_vmms(config.architecture)[vmm]]
    needed += drivers.FOR_IMAGES if config.has_image else ["SQUASHFS"] * bool(config.harnesses)
    needed += ["VIRTIO_FS"] * bool(config.mounts)
    with suppress(FileNotFoundError):  # The store was emptied, and the sandbox has its own link.
        drivers.require(title, drivers.missing_from(store.path(config.kernel).read_bytes()), needed)


def _check_harness_env(folder: Folder, plan: Plan, given: VmOptions) -> None:
    """The guest would refuse these too, but only after it had run and used up its saved memory."""
    for name, env in (given.get("harness_env") or {}).items():
        if name not in plan.config.harnesses:
            raise SandboxError(f"there is environment for {name!r}, but no harness of that name")
        disk = store.path(plan.config.harnesses[name])
        if not disk.exists():  # The store was emptied, but each of its users has its own link.
            disk = (plan.source or folder).path / _harness_file(name)
        if not disks.read_manifest(disk).command:
            raise SandboxError(f"there is environment for harness {name!r}, but it has no command")
        if not all(is_variable(*map(os.fsdecode, pair)) for pair in env.items()):
            raise SandboxError(f"the environment for harness {name!r} has a bad name or a NUL")


def _check_ports(config: Config) -> None:
    """The supervisor would find a taken port too, but could only say that the boot had failed."""
    for port in map(ports.parse, config.ports):
        family = socket.AF_INET6 if ":" in port.address else socket.AF_INET
        try:
            socket.create_server((port.address, port.host), family=family).close()
        except OSError as error:
            raise ports.cannot_publish(port, error) from None


def _check_tap(machine: Machine) -> None:
    """Refuse a missing tap. As root, a VMM would make one that leads nowhere."""
    if machine.nic and machine.nic.startswith("tap:"):
        name = machine.nic.removeprefix("tap:")
        if name not in (known for _, known in socket.if_nameindex()):
            raise SandboxError(f"there is no tap device {name}: make it with `ip tuntap add`")
