"""A VM's options, from what the caller gave to the disks in the sandbox's folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from msgspec import structs

from harness_loader import manifest
from keelvm_build import disks, images, initramfs, kernel
from vsock_rpc.wire.units import format_size, parse_size

from .errors import SandboxError
from .home import store
from .home.folders import Folder
from .home.records import Config
from .vmm import machine

MAX_HARNESSES = 12  # Firecracker has 17 devices in all.
_MIB = 1 << 20
_RANGES = {"memory": (192 * _MIB, 1 << 40), "disk_size": (256 * _MIB, 8 << 40)}
_IMAGE = "image.sqfs"

File = str | os.PathLike[str]


class VmOptions(TypedDict, total=False):
    image: File | None
    harnesses: Sequence[File] | None
    cpus: int | None
    memory: int | str | None
    disk_size: int | str | None
    accel: str | None


def check(options: VmOptions) -> dict[str, int | str]:
    """The plain settings among the options, as `Config` holds them."""
    if unknown := options.keys() - VmOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if isinstance(options.get("harnesses"), str | os.PathLike):
        raise TypeError("harnesses takes a list of files")
    settings: dict[str, int | str] = {}
    for name, value in (("memory", options.get("memory")), ("disk_size", options.get("disk_size"))):
        if value is not None:
            settings[name] = _size(name, value)
    if (cpus := options.get("cpus")) is not None:
        if not isinstance(cpus, int) or not 1 <= cpus <= 255:
            raise SandboxError(f"cpus must be a whole number from 1 to 255, not {cpus!r}")
        settings["cpus"] = cpus
    if (accel := options.get("accel")) is not None:
        if accel not in ("auto", "kvm", "tcg"):
            raise SandboxError(f"accel must be auto, kvm or tcg, not {accel!r}")
        settings["accel"] = accel
    return settings


def resolve(options: VmOptions, saved: Config | None) -> Config:
    """Lay the options over the saved ones. An empty `image` stands for the default one."""
    settings = check(options)
    harnesses = _harnesses(options.get("harnesses") or (), saved.harnesses if saved else {})
    image = None
    if (given := options.get("image")) is not None:
        disks.check_squashfs(Path(given), "an image")
        image = store.add(Path(given))
    if saved and image not in (None, saved.image):
        raise SandboxError(f"this sandbox was made on another image than {given}, and needs it")
    if saved and settings.get("disk_size", saved.disk_size) != saved.disk_size:
        raise SandboxError(f"this sandbox's disk is {format_size(saved.disk_size)}, and stays so")
    base = saved or Config(image=image or "")
    return structs.replace(base, harnesses=harnesses, **settings)


def default_image() -> str:
    return store.add(images.default_image())


def boot_files() -> dict[str, str]:
    """The installed kernel and runtime, which each cold boot takes."""
    built = kernel.debian_kernel()
    files = {machine.KERNEL: built.elf, machine.INITRAMFS: initramfs.initramfs(built)}
    return {name: store.add(path) for name, path in files.items()}


def read_only_disks(config: Config) -> dict[str, str]:
    """By their names in the sandbox's folder. A manifest's name is safe as a QEMU option."""
    harnesses = {f"harness-{name}.sqfs": digest for name, digest in config.harnesses.items()}
    return {_IMAGE: config.image, **harnesses}


def furnish(folder: Folder, config: Config, files: dict[str, str]) -> None:
    for name, digest in {**files, **read_only_disks(config)}.items():
        store.link(digest, folder.path / name)


def _size(name: str, value: int | str) -> int:
    size = parse_size(value) if isinstance(value, str) else value
    low, high = _RANGES[name]
    if not low <= size <= high:
        raise SandboxError(
            f"{name.replace('_', ' ')} must be {format_size(low)} to {format_size(high)}, "
            f"not {format_size(size)}; write it as 512M or 2G"
        )
    return int(-(-size // _MIB) * _MIB)


def _harnesses(files: Sequence[File], saved: dict[str, str]) -> dict[str, str]:
    given = [(os.fspath(file), disks.read_manifest(Path(file))) for file in files]
    manifest.check_together(given)
    if len(saved.keys() | {spec.name for _, spec in given}) > MAX_HARNESSES:
        raise SandboxError(f"a sandbox takes up to {MAX_HARNESSES} harnesses")
    return {**saved, **{spec.name: store.add(Path(file)) for file, spec in given}}
