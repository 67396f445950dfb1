"""Debian 13's packages, whatever the host runs."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import cache, tools
from .tools import Argument

SUITE = "trixie"

KERNEL = "linux-image"
RUNTIME = (
    "libc6",
    "libexpat1",
    "libpython3.13-minimal",
    "libpython3.13-stdlib",
    "python3.13-minimal",
    "zlib1g",
)
_OTHERS = ("busybox-static",)

# Run by mmdebstrap, which has set up apt for us. Only the named packages are wanted, and
# none of what they depend on. The kernel's own package has its version in its name.
_DOWNLOAD = """
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$KEELVM_INTO"
kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p')
apt-get -o APT::Sandbox::User="$(id -un)" download $kernel $KEELVM_PACKAGES
"""


def bootstrap(options: Sequence[Argument], target: Path, env: dict[str, str] | None = None) -> None:
    mirror = os.environ.get("KEELVM_DEBIAN_MIRROR")
    command = ["mmdebstrap", "--architectures=amd64", "--skip=chroot/mount", *options]
    tools.run([*command, SUITE, target, *([mirror] if mirror else [])], env=env)


def packages() -> Path:
    """A folder of the .deb files that the kernel and the runtime are made from."""
    names = " ".join([*RUNTIME, *_OTHERS])

    def download(into: Path) -> None:
        options = ["--mode=chrootless", "--skip=check/chrootless", "--variant=extract"]
        options += ["--include=gcc-14-base", f"--extract-hook=set -e{_DOWNLOAD}"]
        with tempfile.TemporaryDirectory() as scratch:
            bootstrap(options, Path(scratch), {"KEELVM_INTO": str(into), "KEELVM_PACKAGES": names})

    return cache.entry("Debian_packages", [SUITE, names, _DOWNLOAD], download)


def files(*names: str) -> list[Path]:
    folder = packages()
    return [next(folder.glob(f"{name}{'-' if name == KERNEL else '_'}*.deb")) for name in names]


def unpack(debs: Sequence[Path], into: Path) -> None:
    for deb in debs:
        tools.run(["dpkg-deb", "--extract", deb, into])
