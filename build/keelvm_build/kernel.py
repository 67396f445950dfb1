"""Debian's cloud kernel as an ELF, which both VMMs boot directly, and the modules it needs."""

import lzma
import re
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

from . import cache, debian, tools
from .tools import BuildError

_DRIVERS = ("virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "squashfs", "overlay")


class Kernel(NamedTuple):
    elf: Path
    modules: list[Path]  # In the order to load them.


def debian_kernel() -> Kernel:
    debs = debian.files(debian.KERNEL)

    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            debian.unpack(debs, root)
            (into / "vmlinux").write_bytes(_unpack(next(root.glob("boot/vmlinuz-*")).read_bytes()))
            for number, (name, code) in enumerate(_modules(root).items()):
                (into / f"{number:02}-{name}.ko").write_bytes(code)

    folder = cache.entry("kernel", [debs[0].name, Path(__file__)], build)
    return Kernel(folder / "vmlinux", sorted(folder.glob("*.ko")))


def _unpack(bzimage: bytes) -> bytes:
    """The x86 boot protocol's header says where the payload is. Its last 4 bytes are a size."""
    start, length = struct.unpack_from("<II", bzimage, 0x248)
    start += (bzimage[0x1F1] + 1) * 512
    return tools.run(["zstd", "--decompress"], feed=bzimage[start : start + length - 4])


def _modules(root: Path) -> dict[str, bytes]:
    paths = {_name(path.name): path for path in root.rglob("*.ko.xz")}
    built_in = {_name(line) for line in next(root.rglob("modules.builtin")).read_text().split()}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in paths:
            raise BuildError(f"the kernel has no {name} driver")
        # Unpacked here, where it is many times faster than in an emulated guest.
        code = lzma.decompress(paths[name].read_bytes())
        for needed in re.findall(rb"\0depends=([^\0]*)", code)[0].split(b","):
            if needed:
                add(_name(needed.decode()))
        ordered[name] = code

    for driver in _DRIVERS:
        add(driver)
    return ordered


def _name(path: str) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")
