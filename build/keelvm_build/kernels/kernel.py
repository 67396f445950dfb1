"""Kernels that both VMMs boot directly, with the modules that they need."""

import filecmp
import lzma
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import cache, debian
from ..architectures import HOST, Arch
from ..host.files import stamp
from ..host.tools import BuildError
from . import drivers, formats, tuned

DEBIAN = "debian"
TUNED = "tuned"
OURS = (DEBIAN, TUNED)
# The arguments under emulation, where a program at random addresses is translated anew for each
# run. docs/security.md says what these give up.
EMULATED = ("norandmaps", "mitigations=off", "init_on_alloc=0", "cryptomgr.notests")

_MAX_SIZE = 2 << 30
_DRIVERS = ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "squashfs", "overlay"]
_DRIVERS += ["veth"]  # A first rule may come at any time, and a sealed PID 1 can load no module.
_DRIVERS += ["virtio_balloon"]
# Programs look for their files in /dev, which are not there until the module is loaded.
_DEVICES = ["fuse", "loop", "tun"]


class Kernel(NamedTuple):
    file: Path
    modules: Sequence[Path] = ()  # In the order to load them.
    missing: Sequence[str] = ()  # Drivers that it has in neither form.
    devices: Sequence[Path] = ()  # More modules, for a guest without the seal.


def find(choice: str | os.PathLike[str], arch: Arch = HOST) -> Kernel:
    if choice == DEBIAN:
        return debian_kernel(arch)
    return Kernel(tuned.file(arch)) if choice == TUNED else _own_kernel(Path(choice), arch)


def _own_kernel(path: Path, arch: Arch) -> Kernel:
    if not path.is_file():
        raise BuildError(f"a kernel is {DEBIAN}, {TUNED} or a file, and there is no file {path}")
    if path.stat().st_size > _MAX_SIZE:
        raise BuildError(f"{path} is over 2 GiB, so it is no kernel")

    def build(into: Path) -> None:
        code = formats.bootable(path.read_bytes(), arch, str(path))
        drivers.check_version(code, str(path))
        (into / "vmlinux").write_bytes(code)
        (into / "missing").write_text(" ".join(drivers.missing_from(code)))

    recipe: list[str | Path] = [stamp(path), arch.name, Path(drivers.__file__)]
    folder = cache.entry("copy_of_your_kernel", recipe, build)
    file, missing = folder / "vmlinux", (folder / "missing").read_text().split()
    # What `keelvm build kernel` wrote is known, and so are its modules.
    if "VIRTIO_BLK" in missing and filecmp.cmp(file, debian_kernel(arch).file, shallow=False):
        return debian_kernel(arch)
    return Kernel(file, missing=missing)


def debian_kernel(arch: Arch = HOST) -> Kernel:
    debs = debian.files(debian.KERNEL, arch=arch)

    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            debian.unpack(debs, root)
            shipped = next(root.glob("boot/vmlinuz-*")).read_bytes()
            (into / "vmlinux").write_bytes(formats.bootable(shipped, arch, "Debian's kernel"))
            always = modules(root, _DRIVERS)
            for number, (name, code) in enumerate(modules(root, [*_DRIVERS, "virtio_net"]).items()):
                prefix = "" if name in always else "nic-"  # PID 1 loads those only for a NIC.
                (into / f"{prefix}{number:02}-{name}.ko").write_bytes(code)
            for number, (name, code) in enumerate(modules(root, _DEVICES).items()):
                (into / f"device-{number:02}-{name}.ko").write_bytes(code)

    folder = cache.entry(arch.entry("kernel"), [debs[0].name, Path(__file__)], build)
    devices = sorted(folder.glob("device-*.ko"))
    return Kernel(folder / "vmlinux", sorted({*folder.glob("*.ko")} - {*devices}), devices=devices)


def modules(root: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """Find modules and their dependencies in an unpacked kernel package, in loading order."""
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
