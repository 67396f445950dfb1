"""All modules of Debian's kernel as a harness disk, for a guest that may load them."""

import lzma
import shutil
from pathlib import Path
from typing import NamedTuple

from harness_loader import manifest

from .. import cache, debian, disks
from ..architectures import HOST, Arch
from ..host import tools

PACKAGES = "kmod_packages"  # The name of their entry in the cache.


class ModulesDisk(NamedTuple):
    path: Path
    spec: manifest.Manifest

    @property
    def kernel_argument(self) -> str:
        """It has the kernel load a module when one is needed, though the image has no modprobe."""
        return f"sysctl.kernel.modprobe={self.spec.mount}/bin/modprobe"


def packages(arch: Arch = HOST, *, renew: bool = False) -> Path:
    names = ["busybox-static", "kmod", "libc6", "liblzma5", "libssl3t64", "libzstd1", "zlib1g"]
    return debian.download(PACKAGES, names, arch, renew=renew)


def disk(arch: Arch = HOST) -> ModulesDisk:
    [busybox] = packages(arch).glob("busybox-static_*")
    for_host = sorted(deb for deb in packages().iterdir() if not deb.name.startswith("busybox"))
    debs = [*debian.files(debian.KERNEL, arch=arch), busybox, *for_host]

    def build(into: Path) -> None:
        with cache.scratch() as root:
            debian.unpack(debs, root)
            [top] = (root / "usr/lib/modules").iterdir()
            # Unpacking and depmod are many times faster here than in an emulated guest.
            for packed in top.rglob("*.ko.xz"):
                packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
                packed.unlink()
            libraries = root / HOST.libraries
            depmod = (libraries / HOST.loader_name, "--library-path", libraries)
            options = ["--config=/dev/null", f"--basedir={root}/usr", top.name]
            tools.run([*depmod, "--argv0", "depmod", root / "usr/bin/kmod", *options])
            (top / "bin").mkdir()
            shutil.copy(root / "usr/bin/busybox", top / "bin/modprobe")
            text = f'name = "keelvm-modules"\nmount = "/lib/modules/{top.name}"\n'
            for folder in (top, into):
                (folder / manifest.FILENAME).write_text(text)
            disks.harness(top, into / "disk")

    recipe: list[str | Path] = [*(deb.name for deb in debs), Path(__file__)]
    folder = cache.entry(arch.entry("disk_of_kernel_modules"), recipe, build)
    return ModulesDisk(folder / "disk", manifest.load(folder))
