"""Debian 13's virtiofsd, with the libraries that let it run on any host."""

import shutil
import tempfile
from pathlib import Path

from . import cache, debian
from .architectures import HOST, Arch

PACKAGES = "virtiofsd_packages"  # The name of their entry in the cache.

_LOADER = HOST.loader_name
_LIBRARIES = (_LOADER, "libc.so.6", "libcap-ng.so.0", "libgcc_s.so.1", "libseccomp.so.2")


def packages(arch: Arch = HOST, *, renew: bool = False) -> Path:
    names = ["virtiofsd", "libc6", "libcap-ng0", "libgcc-s1", "libseccomp2"]
    return debian.download(PACKAGES, names, arch, renew=renew)


def command() -> list[str]:
    """The words that run it."""
    debs = sorted(packages().iterdir())

    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            debian.unpack(debs, root := Path(scratch))
            shutil.copy(root / "usr/libexec/virtiofsd", into)
            for name in _LIBRARIES:
                shutil.copy(root / HOST.libraries / name, into)

    folder = cache.entry("virtiofsd", [*(deb.name for deb in debs), *_LIBRARIES], build)
    return [str(folder / _LOADER), "--library-path", str(folder), str(folder / "virtiofsd")]
