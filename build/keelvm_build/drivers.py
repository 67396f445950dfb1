"""What a kernel has built in, known by text that each driver puts into it.

A kernel need not carry its config, and may have no symbols.
"""

from collections.abc import Iterable

from .tools import BuildError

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
    "PVH": b"\x12\0\0\0Xen\0",  # The ELF note with the entry point that QEMU uses.
}

ALWAYS = ("VIRTIO_BLK", "VIRTIO_VSOCKETS", "EXT4_FS", "DEVTMPFS", "MEMCG", "CGROUP_PIDS")
FOR_INITRAMFS = (*ALWAYS, "BLK_DEV_INITRD")
FOR_IMAGES = ("SQUASHFS", "OVERLAY_FS")
FOR_VMM = {"qemu": ("VIRTIO_PCI", "PVH"), "firecracker": ("VIRTIO_MMIO",)}


def missing_from(elf: bytes) -> list[str]:
    return [name for name, mark in _MARKS.items() if mark not in elf]


def require(title: str, missing: Iterable[str], needed: Iterable[str]) -> None:
    if lacking := sorted(set(missing) & set(needed)):
        options = ", ".join(f"CONFIG_{name}=y" for name in lacking)
        raise BuildError(f"{title} lacks drivers that must be built in: {options}")
