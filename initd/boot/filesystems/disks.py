"""Knowing disks by their content, never by their order."""

import os
import struct
from typing import NamedTuple

from ..settings import BootError

EXT4 = "ext4"
SQUASHFS = "squashfs"

_VALID = 1
_ERRORS = 2
_64BIT = 0x80
_WORTH_GROWING = 1 << 20


class Disk(NamedTuple):
    device: str
    kind: str = "no known filesystem"
    label: str = ""
    uuid: str = ""
    size: int = 0
    spare: bool = False  # The device has room that its filesystem does not use.
    damaged: bool = False

    def __str__(self) -> str:
        return f"{self.device} holds {self.kind}" + (f" {self.label!r}" if self.label else "")


def scan() -> list[Disk]:
    names = [name for name in os.listdir("/sys/class/block") if name.startswith("vd")]
    return [identify(f"/dev/{name}") for name in sorted(names)]


def identify(device: str) -> Disk:
    with open(device, "rb", buffering=0) as file:
        head = file.read(2048).ljust(2048, b"\0")
        size = file.seek(0, os.SEEK_END)
    if head[:4] == b"hsqs":
        disk, needed = Disk(device, SQUASHFS), struct.unpack_from("<Q", head, 40)[0]
    elif head[1080:1082] == b"\x53\xef":
        label = os.fsdecode(head[1144:1160].rstrip(b"\0"))
        needed = _ext4_size(head[1024:])
        damaged = head[1082] & (_VALID | _ERRORS) != _VALID
        uuid = head[1128:1144].hex()
        disk = Disk(device, EXT4, label, uuid, size, size - needed >= _WORTH_GROWING, damaged)
    else:
        return Disk(device)
    if size < needed:
        raise BootError(f"{device} is truncated: it has {size} of its {disk.kind}'s {needed} bytes")
    return disk


def find_root(disks: list[Disk], spec: str) -> Disk:
    key, _, value = spec.partition("=")
    found = [
        disk
        for disk in disks
        if disk.kind == EXT4
        and {
            "LABEL": disk.label == value,
            "UUID": disk.uuid == value.replace("-", "").lower(),
        }.get(key, disk.device == spec)
    ]
    if len(found) != 1:
        count = "more than one" if found else "no"
        raise BootError(f"{count} ext4 disk matches keelvm.root={spec}: {_summary(disks)}")
    return found[0]


def find_mounted(disks: list[Disk]) -> Disk:
    """The one that the kernel has made `/`."""
    for disk in disks:
        if disk.kind == EXT4 and os.stat(disk.device).st_rdev == os.stat("/").st_dev:
            return disk
    raise BootError(f"a baked root must be an ext4 on a virtio disk: {_summary(disks)}")


def find_read_only(disks: list[Disk], expected: int | None) -> list[Disk]:
    found = [disk for disk in disks if disk.kind == SQUASHFS]
    if expected is not None and len(found) != expected:
        raise BootError(f"expected {expected} squashfs disks, but {_summary(disks)}")
    return found


def _ext4_size(superblock: bytes) -> int:
    low, shift, high = (struct.unpack_from("<I", superblock, at)[0] for at in (4, 24, 336))
    blocks: int = low | (high << 32 if superblock[96] & _64BIT else 0)
    return blocks << 10 + min(int(shift), 6)


def _summary(disks: list[Disk]) -> str:
    return ", ".join(map(str, disks)) or "the kernel sees no virtio disk"
