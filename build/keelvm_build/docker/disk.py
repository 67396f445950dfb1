"""Debian 13's Docker as a harness disk, with its own libraries, so that it runs on any image.

Its programs name a loader on that disk, whose search path is overwritten to match.
"""

import shutil
from pathlib import Path

from .. import cache, debian, disks, programs
from ..architectures import HOST, Arch
from ..host import tools
from ..host.tools import BuildError

NAME = "docker"
PACKAGES = "Docker_packages"  # The name of their entry in the cache.
TRUST = Path(__file__).with_name("trust.sh")

_MOUNT = "/run/keelvm-docker"
_HERE = Path(__file__).parent
_NAMES = ["docker.io", "docker-cli", "docker-buildx", "docker-compose", "containerd", "runc"]
_NAMES += ["tini", "iptables", "jq", "busybox-static", "libc6", "libcap2", "libjq1", "libmnl0"]
_NAMES += ["libnftnl11", "libonig5", "libseccomp2", "libsystemd0", "libxtables12"]
# By their places on the disk. Only `bin` is on the jobs' PATH.
_PROGRAMS = {
    "bin/docker": "usr/bin/docker",
    "plugins/docker-buildx": "usr/libexec/docker/cli-plugins/docker-buildx",
    "plugins/docker-compose": "usr/libexec/docker/cli-plugins/docker-compose",
    "sbin/dockerd": "usr/sbin/dockerd",
    "sbin/docker-proxy": "usr/sbin/docker-proxy",
    "sbin/docker-init": "usr/bin/tini-static",
    "sbin/containerd": "usr/bin/containerd",
    "sbin/containerd-shim-runc-v2": "usr/bin/containerd-shim-runc-v2",
    "sbin/xtables-nft-multi": "usr/sbin/xtables-nft-multi",
    "sbin/busybox": "usr/bin/busybox",
    "sbin/jq": "usr/bin/jq",
    "libexec/runc": "usr/sbin/runc",
}
_LINKS = {
    "bin/docker-compose": "../plugins/docker-compose",
    "sbin/iptables": "xtables-nft-multi",
    "sbin/ip6tables": "xtables-nft-multi",
    "sbin/modprobe": "busybox",
    "sbin/xz": "busybox",
}
_LOADER = "so/ld"  # Its whole path has to fit in the place of the usual one.
_IN_LOADER = {"/etc/ld.so.cache": "/dev/null/cache", "/etc/ld.so.preload": "/dev/null/preload"}


def packages(arch: Arch = HOST, *, renew: bool = False) -> Path:
    return debian.download(PACKAGES, _NAMES, arch, renew=renew)


def harness(arch: Arch = HOST) -> Path:
    debs = sorted(packages(arch).iterdir())

    def build(into: Path) -> None:
        with cache.scratch() as work:
            debian.unpack(debs, root := work / "root")
            _assemble(root, top := work / "disk", arch)
            disks.harness(top, into / "disk")

    ours = sorted(path for path in _HERE.iterdir() if path.is_file())
    recipe: list[str | Path] = [*(deb.name for deb in debs), *ours]
    return cache.entry(arch.entry("Docker_disk"), recipe, build) / "disk"


def _assemble(root: Path, top: Path, arch: Arch) -> None:
    libraries = root / arch.libraries
    shutil.copytree(libraries / "xtables", top / "xtables", symlinks=True)
    for folder in {"so", *(place.partition("/")[0] for place in _PROGRAMS)}:
        (top / folder).mkdir()
    for place, path in _PROGRAMS.items():
        shutil.copy(root / path, top / place)
        if _copy_libraries(top / place, libraries, top):
            _overwrite(top / place, arch.loader, f"{_MOUNT}/{_LOADER}")
    shutil.copy(libraries / arch.loader_name, top / _LOADER)
    searched = f"/lib/{arch.triplet}/"  # The loader knows its length.
    for old, new in {searched: f"{_MOUNT}/so/".ljust(len(searched), "/"), **_IN_LOADER}.items():
        _overwrite(top / _LOADER, old, new)
    for place, target in _LINKS.items():
        (top / place).symlink_to(target)
    for name in ("harness.toml", "start.sh"):
        shutil.copyfile(_HERE / name, top / name)
    wrapper = f"#!{_MOUNT}/sbin/busybox sh\nruntime={_MOUNT}/libexec/runc\n{TRUST.read_text()}"
    (top / "sbin/runc").write_text(wrapper)
    for item in (top, *top.rglob("*")):
        if not item.is_symlink():
            item.chmod(0o755)  # Whatever the umask.


def _copy_libraries(binary: Path, libraries: Path, top: Path) -> bool:
    """Copy those that it needs, and that they need. Returns whether there are any."""
    needed = (
        tools.run([programs.find("patchelf"), "--print-needed", binary], fine=(0, 1))
        .decode()
        .split()
    )
    for name in needed:
        if not (name.startswith("ld-linux") or (copy := top / "so" / name).exists()):
            shutil.copy(libraries / name, copy)
            _copy_libraries(copy, libraries, top)
    return bool(needed)


def _overwrite(binary: Path, old: str, new: str) -> None:
    """In place, since patchelf moves what Go's programs need to stay put."""
    if (text := f"{old}\0".encode()) not in (code := binary.read_bytes()):
        raise BuildError(f"cannot patch {old} out of {binary.name}, which lacks it")
    binary.write_bytes(code.replace(text, new.encode().ljust(len(text), b"\0"), 1))
