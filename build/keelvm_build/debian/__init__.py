"""Debian 13's packages, on any host: this needs none of Debian's own programs."""

import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from .. import cache
from ..architectures import HOST, Arch
from .sources import SUITE

if TYPE_CHECKING:
    from .index import Index, Package

__all__ = ["SUITE"]

BOOT_PACKAGES = "Debian_packages"  # The name of their entry in the cache.

KERNEL = "linux-image"
E2FSCK = "e2fsck-static"
RUNTIME = (
    "libc6",
    "libexpat1",
    "libpython3.13-minimal",
    "libpython3.13-stdlib",
    "python3.13-minimal",
    "zlib1g",
)


def read_index(arch: Arch = HOST) -> "Index":
    from .index import Index  # Here, since most starts download nothing.

    with cache.downloading():
        return Index(arch)


def fetch(packages: Iterable["Package"], into: Path) -> list[Path]:
    """Put their .deb files into that folder, each checked against Debian's signature."""
    from . import transfer

    wanted = {package.file_name: package.wanted for package in packages}
    with cache.downloading():
        for name, path in zip(wanted, transfer.fetch(wanted.values(), "from Debian"), strict=True):
            shutil.copyfile(path, into / name)
    return [into / name for name in wanted]


def download(
    title: str, packages: Sequence[str], arch: Arch = HOST, *, renew: bool = False
) -> Path:
    """A folder with the .deb files of just these packages, and none that they depend on."""

    def build(into: Path) -> None:
        index = read_index(arch)
        # The kernel's package has its version in its name, so the metapackage is asked for it.
        names = (index.get(n).needs()[0][0] if n.startswith(KERNEL) else n for n in packages)
        fetch(map(index.get, names), into)

    return cache.entry(arch.entry(title), [SUITE, *packages], build, renew=renew)


def boot_packages(arch: Arch = HOST, *, renew: bool = False) -> Path:
    names = [f"{KERNEL}-cloud-{arch.name}", E2FSCK, *RUNTIME]
    return download(BOOT_PACKAGES, names, arch, renew=renew)


def files(*names: str, arch: Arch = HOST) -> list[Path]:
    folder = boot_packages(arch)
    return [next(folder.glob(f"{name}{'-' if name == KERNEL else '_'}*.deb")) for name in names]


def extract(packages: Iterable["Package"], into: Path, keeps: Callable[[str], bool] = bool) -> None:
    """Download and unpack them. None of their scripts runs."""
    with cache.scratch() as scratch:
        unpack(fetch(packages, scratch), into, keeps)


def unpack(debs: Sequence[Path], into: Path, keeps: Callable[[str], bool] = bool) -> None:
    """`keeps` is asked about each path, which is relative."""

    def one(deb: Path) -> None:
        with open(deb, "rb") as file:
            file.seek(len(b"!<arch>\n"))
            while not (header := file.read(60)).startswith(b"data.tar"):
                file.seek((int(header[48:58]) + 1) & ~1, os.SEEK_CUR)
            with tarfile.open(fileobj=file, mode="r|*", bufsize=1 << 16) as tar:
                tar.extraction_filter = lambda member, _: member  # Debian has signed it.
                for member in tar:
                    if not keeps(name := member.name.removeprefix("./")):
                        continue
                    path = into / name
                    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                    if not member.isdir():
                        tar.extract(member, into)
                    elif path != into:
                        path.chmod(member.mode | 0o700)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(one, debs))
