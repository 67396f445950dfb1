"""What a kernel has built in, known by text that each driver puts into it.

A kernel need not carry its config, and may have no symbols.
"""

import re
from collections.abc import Iterable, Sequence

from ..architectures import Arch
from ..cache import log
from ..host.tools import BuildError

_OLDEST = (5, 19)  # For a cgroup's memory.peak.
_MARKS = {
    "VIRTIO_BLK": b"virtio_blk\0",
    "VIRTIO_VSOCKETS": b"vmw_vsock_virtio_transport\0",
    "EXT4_FS": b"EXT4-fs",
    "DEVTMPFS": b"devtmpfs: initialized",
    "MEMCG": b"Memory cgroup out of memory",
    "CGROUP_PIDS": b"fork rejected by pids controller",
    "BLK_DEV_INITRD": b"Initramfs unpacking failed",
    "SQUASHFS": b"squashfs: version",
    "OVERLAY_FS": b"overlayfs: ",
    "VIRTIO_PCI": b"virtio-pci\0",
    "VIRTIO_MMIO": b"virtio-mmio\0",
    "VIRTIO_FS": b"virtio-fs: ",
    "PVH": b"\x12\0\0\0Xen\0",  # The ELF note with the entry point that QEMU uses.
    "PCI_HOST_GENERIC": b"pci-host-ecam-generic\0",
}

ALWAYS = ("VIRTIO_BLK", "VIRTIO_VSOCKETS", "EXT4_FS", "DEVTMPFS", "MEMCG", "CGROUP_PIDS")
FOR_INITRAMFS = (*ALWAYS, "BLK_DEV_INITRD")
FOR_IMAGES = ("SQUASHFS", "OVERLAY_FS")


def for_vmms(arch: Arch) -> dict[str, Sequence[str]]:
    return {"qemu": arch.board.drivers, "firecracker": ("VIRTIO_MMIO",)}


def check_version(kernel: bytes, title: str) -> None:
    found = re.search(rb"Linux version (\d+)\.(\d+)", kernel)
    if found and (version := (int(found[1]), int(found[2]))) < _OLDEST:
        raise BuildError(
            "{} is Linux {}.{}, and {}.{} or later is needed".format(title, *version, *_OLDEST)
        )


def missing_from(kernel: bytes) -> list[str]:
    return [name for name, mark in _MARKS.items() if mark not in kernel]


def require(title: str, missing: Iterable[str], needed: Iterable[str]) -> None:
    if lacking := sorted(set(missing) & set(needed)):
        options = ", ".join(f"CONFIG_{name}=y" for name in lacking)
        raise BuildError(f"{title} lacks drivers that must be built in: {options}")


def check_for_any_use(title: str, missing: Sequence[str], arch: Arch) -> None:
    """At build, it is not known which VMM will run it, or with which disks."""
    if lacking := set(missing) & set(FOR_IMAGES):
        log.warning("%s takes no image or harness: it lacks %s", title, ", ".join(sorted(lacking)))
    unfit = {vmm: set(missing) & set(needed) for vmm, needed in for_vmms(arch).items()}
    if all(unfit.values()):
        require(title, missing, set().union(*unfit.values()))
    for vmm, lacking in unfit.items():
        if lacking:
            log.warning("%s cannot boot under %s: it lacks %s", title, vmm, ", ".join(lacking))
