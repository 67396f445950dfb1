"""A VM's options, from what the caller gave to what the sandbox keeps."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from msgspec import structs

from harness_loader import manifest
from keelvm_build import disks, ext4, kernel, rootfs
from keelvm_build.images import containers, making
from vsock_rpc.wire.units import format_size, parse_size

from .errors import SandboxError
from .home import store
from .home.records import Config

MAX_HARNESSES = 12  # Firecracker has 17 devices in all.
CHOICES = {"accel": ("auto", "kvm", "tcg"), "vmm": ("auto", "qemu", "firecracker")}

_MIB = 1 << 20
_RANGES = {"memory": (192 * _MIB, 1 << 40), "disk_size": (256 * _MIB, 8 << 40)}

File = str | os.PathLike[str]
HarnessEnv = Mapping[str, Mapping[str, str]]


class VmOptions(TypedDict, total=False):
    image: File | None
    root_disk: File | None
    harnesses: Sequence[File] | None
    kernel: File | None
    cpus: int | None
    memory: int | str | None
    disk_size: int | str | None
    vmm: str | None
    accel: str | None
    privileged: bool | None
    # These are for one start, and are not remembered.
    harness_env: HarnessEnv | None
    wait: bool | None
    warm: bool | None
    snapshot: str | None
    cold: bool | None


def check(options: Mapping[str, object]) -> dict[str, object]:
    """The plain settings among the options, as `Config` holds them."""
    if unknown := options.keys() - VmOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("harnesses"), str | os.PathLike):
        raise TypeError("harnesses takes a list of files")
    if "image" in given and "root_disk" in given:
        raise SandboxError("a root disk is the whole root: give it or an image, not both")
    settings: dict[str, object] = {n: _size(n, given[n]) for n in _RANGES if n in given}
    if "cpus" in given:
        if not isinstance(cpus := given["cpus"], int) or not 1 <= cpus <= 255:
            raise SandboxError(f"cpus must be a whole number from 1 to 255, not {cpus!r}")
        settings["cpus"] = cpus
    for name in CHOICES.keys() & given.keys():
        if given[name] not in CHOICES[name]:
            raise SandboxError(f"{name} must be {' or '.join(CHOICES[name])}, not {given[name]!r}")
        settings[name] = given[name]
    if "privileged" in given:
        if not isinstance(given["privileged"], bool):  # The text "false" must not lift the seal.
            raise TypeError(f"privileged is True or False, not {given['privileged']!r}")
        settings["privileged"] = given["privileged"]
    return settings


def resolve(options: VmOptions, saved: Config | None) -> Config:
    """Lay the options over the saved ones. An empty `image` stands for the default one."""
    settings = check(options)
    kept = saved.harnesses if saved else {}
    settings["harnesses"] = _harnesses(options.get("harnesses") or (), kept)
    if (choice := options.get("kernel")) is not None:
        settings["kernel"] = _kernel(choice)
    base = _same_root(options, saved) if saved else _new_root(options)
    config = structs.replace(base, **settings)
    if (saved or not config.has_image) and config.disk_size < base.disk_size:
        raise SandboxError(f"the disk is {format_size(base.disk_size)}, and cannot shrink")
    return config


def _new_root(options: VmOptions) -> Config:
    if (disk := options.get("root_disk")) is not None:
        size = os.stat(disk).st_size
        if not ext4.space(Path(disk)):
            raise SandboxError(f"{disk} is not an ext4 file, so it cannot be a root disk")
        rootfs.check_architecture(Path(disk))
        return Config(image=None, source=os.path.abspath(disk), disk_size=-(-size // _MIB) * _MIB)
    if (image := options.get("image")) is None:
        return Config(image="")
    return Config(image=_image(image), source=_reference(image))


def _same_root(options: VmOptions, saved: Config) -> Config:
    """A tag that has moved since does not lock its sandbox out."""
    disk, image = options.get("root_disk"), options.get("image")
    if disk is not None and (saved.has_image or os.path.abspath(disk) != saved.source):
        raise SandboxError(f"this sandbox was not made from {disk}, and keeps its own disk")
    same_tag = image is not None and saved.source and _reference(image) == saved.source
    if image is not None and not same_tag and _image(image) != saved.image:
        raise SandboxError(f"this sandbox was made on another image than {image}, and needs it")
    return saved


def _reference(image: File) -> str | None:
    return image if isinstance(image, str) and containers.is_reference(image) else None


def _image(image: File) -> str:
    if reference := _reference(image):
        return store.add(making.pulled_image(reference))
    disks.check_image(Path(image))
    return store.add(Path(image))


def _kernel(choice: File) -> str:
    if choice in (kernel.DEBIAN, kernel.TUNED):
        return str(choice)
    found = kernel.find(choice)
    return kernel.DEBIAN if found.modules else store.add(found.elf)


def _size(name: str, value: object) -> int:
    size = parse_size(value) if isinstance(value, str) else value
    low, high = _RANGES[name]
    if not isinstance(size, int | float):
        raise TypeError(f"{name} is a number of bytes or text such as '2G', not {value!r}")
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
