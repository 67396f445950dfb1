"""A VM's options, as the caller gives them."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from vsock_rpc.internal import format_size, parse_duration, parse_size

from ..errors import SandboxError
from . import nic

CHOICES: dict[str, tuple[str, ...]] = {
    "accel": ("auto", "kvm", "tcg"),
    "vmm": ("auto", "qemu", "firecracker"),
}
CHOICES["guest_init"] = ("none", "systemd")

MIB = 1 << 20
_TEN_YEARS = 3653 * 86400
_RANGES = {"memory": (192 * MIB, 1 << 40), "disk_size": (256 * MIB, 8 << 40)}

File = str | os.PathLike[str]
Duration = float | str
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
    net: str | None
    allow: Sequence[str] | None
    secrets: Mapping[str, str | None] | Sequence[str] | None
    guest_init: str | None
    lifetime: Duration | None
    idle_timeout: Duration | None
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
    for name in ("harnesses", "allow", "secrets"):
        if isinstance(given.get(name), str | os.PathLike):
            raise TypeError(f"{name} takes a list, and not one item")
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
    if "net" in given:
        nic.parse(str(given["net"]))
        settings["net"] = given["net"]
    for name in given.keys() & {"lifetime", "idle_timeout"}:
        settings[name] = seconds(name, given[name]) or None
    return settings


def seconds(name: str, value: object) -> float:
    number = parse_duration(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} is a number of seconds or text such as '30m', not {value!r}")
    if not 0 <= number <= _TEN_YEARS:
        raise SandboxError(
            f"{name.replace('_', ' ')} is up to ten years, or 0 for none: not {value}"
        )
    return number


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
    return int(-(-size // MIB) * MIB)
