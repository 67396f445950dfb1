"""What a VMM is asked to run. File names are relative to the sandbox's folder."""

from typing import NamedTuple

KERNEL = "vmlinux"
INITRAMFS = "initramfs"
ROOT_DISK = "vda.ext4"
SOCKET = "v.sock"


class Machine(NamedTuple):
    cpus: int
    memory: int
    accel: str
    read_only_disks: list[str]
    arguments: list[str]  # For the kernel. The driver adds those that its VMM needs.
