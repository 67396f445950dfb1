"""Images: the read-only lower layer of a sandbox's root."""

import tempfile
from pathlib import Path

from . import cache, debian, disks

_PACKAGES = "bash,ca-certificates,coreutils,curl,git,less,mount,netbase,passwd,procps,python3,sudo"
_SET_UP = """set -e
chroot "$1" useradd --create-home --shell /bin/bash --groups sudo user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/user"
chmod 440 "$1/etc/sudoers.d/user"
# mmdebstrap copies these two from the machine that builds.
echo keelvm > "$1/etc/hostname"
rm -f "$1/etc/resolv.conf"
touch "$1/etc/resolv.conf"
"""
_OPTIONS = [
    "--variant=apt",
    f"--include={_PACKAGES}",
    f"--customize-hook={_SET_UP}",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
]


def default_image() -> Path:
    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            tar = Path(scratch, "root.tar")
            debian.bootstrap(_OPTIONS, tar)
            disks.squash_tar(tar, into / "image.sqfs")

    return cache.entry("default_image", [debian.SUITE, *_OPTIONS], build) / "image.sqfs"
