"""Kernels as ELF files, which both VMMs boot directly, with the modules that they need."""

import filecmp
import io
import lzma
import os
import re
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import cache, debian
from ..host import compression
from ..host.files import stamp
from ..host.tools import BuildError
from . import drivers, tuned

DEBIAN = "debian"
TUNED = "tuned"
OURS = (DEBIAN, TUNED)

_MAX_SIZE = 2 << 30
_DRIVERS = ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "squashfs", "overlay"]
_DRIVERS += ["veth"]  # A first rule may come at any time, and a sealed PID 1 can load no module.
_DRIVERS += ["virtio_balloon"]
# Programs look for their files in /dev, which are not there until the module is loaded.
_DEVICES = ["fuse", "loop", "tun"]


class Kernel(NamedTuple):
    elf: Path
    modules: Sequence[Path] = ()  # In the order to load them.
    missing: Sequence[str] = ()  # Drivers that it has in neither form.
    devices: Sequence[Path] = ()  # More modules, for a guest without the seal.


def find(choice: str | os.PathLike[str]) -> Kernel:
    if choice == DEBIAN:
        return debian_kernel()
    return Kernel(tuned.elf()) if choice == TUNED else _own_kernel(Path(choice))


def _own_kernel(path: Path) -> Kernel:
    if not path.is_file():
        raise BuildError(f"a kernel is {DEBIAN}, {TUNED} or a file, and there is no file {path}")
    if path.stat().st_size > _MAX_SIZE:
        raise BuildError(f"{path} is over 2 GiB, so it is no kernel")

    def build(into: Path) -> None:
        image = path.read_bytes()
        try:
            elf = _unpack(image) if image[0x202:0x206] == b"HdrS" else image
        except BuildError as error:
            raise BuildError(f"{path} is truncated, or packed in an unknown way: {error}") from None
        _check_elf(elf, path)
        drivers.check_version(elf, str(path))
        (into / "vmlinux").write_bytes(elf)
        (into / "missing").write_text(" ".join(drivers.missing_from(elf)))

    recipe: list[str | Path] = [stamp(path), Path(drivers.__file__)]
    folder = cache.entry("copy_of_your_kernel", recipe, build)
    elf, missing = folder / "vmlinux", (folder / "missing").read_text().split()
    # What `keelvm build kernel` wrote is known, and so are its modules.
    if "VIRTIO_BLK" in missing and filecmp.cmp(elf, debian_kernel().elf, shallow=False):
        return debian_kernel()
    return Kernel(elf, missing=missing)


def _check_elf(elf: bytes, path: Path) -> None:
    if elf[:5] != b"\x7fELF\x02" or elf[18:20] != b"\x3e\0" or len(elf) < 64:
        raise BuildError(f"{path} is not a vmlinux or bzImage for x86-64")
    if int.from_bytes(elf[40:48], "little") > len(elf):  # The section table comes last.
        raise BuildError(f"{path} is truncated")


def debian_kernel() -> Kernel:
    debs = debian.files(debian.KERNEL)

    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            debian.unpack(debs, root)
            (into / "vmlinux").write_bytes(_unpack(next(root.glob("boot/vmlinuz-*")).read_bytes()))
            always = modules(root, _DRIVERS)
            for number, (name, code) in enumerate(modules(root, [*_DRIVERS, "virtio_net"]).items()):
                prefix = "" if name in always else "nic-"  # PID 1 loads those only for a NIC.
                (into / f"{prefix}{number:02}-{name}.ko").write_bytes(code)
            for number, (name, code) in enumerate(modules(root, _DEVICES).items()):
                (into / f"device-{number:02}-{name}.ko").write_bytes(code)

    folder = cache.entry("kernel", [debs[0].name, Path(__file__)], build)
    devices = sorted(folder.glob("device-*.ko"))
    return Kernel(folder / "vmlinux", sorted({*folder.glob("*.ko")} - {*devices}), devices=devices)


def _unpack(bzimage: bytes) -> bytes:
    """The boot header says where the payload is. A size follows, but gzip has its own."""
    start, length = struct.unpack_from("<II", bzimage, 0x248)
    start += (bzimage[0x1F1] + 1) * 512
    payload = bzimage[start : start + length]
    packed = payload if payload.startswith(compression.GZIP) else payload[:-4]
    with tempfile.TemporaryFile() as elf:
        compression.unpack(io.BufferedReader(io.BytesIO(packed)), elf)
        elf.seek(0)
        return elf.read()


def modules(root: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """From an unpacked kernel package, with what they depend on, in the order to load them."""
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

    for driver in wanted:
        add(driver)
    return ordered


def _name(path: str) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")
