"""Debian 13's packages, whatever the host runs."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .host import tools
from .host.tools import Argument

SUITE = "trixie"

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
# The kernel's package has its version in its name, so the metapackage is asked for it.
_KERNEL_PACKAGE = "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p')"


def bootstrap(options: Sequence[Argument], target: Path, env: dict[str, str] | None = None) -> None:
    mirror = os.environ.get("KEELVM_DEBIAN_MIRROR")
    command = ["mmdebstrap", "--architectures=amd64", "--skip=chroot/mount", *options]
    tools.run([*command, SUITE, target, *([mirror] if mirror else [])], env=env)


def download(title: str, packages: Sequence[str]) -> Path:
    """A folder with the .deb files of just these packages, and none that they depend on."""
    # mmdebstrap sets up apt for us, and for that has to be given something small to extract.
    hook = f"""set -e
        export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        cd "$KEELVM_INTO"
        apt-get -o APT::Sandbox::User="$(id -un)" download {" ".join(packages)}
    """
    options = ["--mode=chrootless", "--skip=check/chrootless", "--variant=extract"]
    options += ["--include=gcc-14-base", f"--extract-hook={hook}"]

    def fetch(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            bootstrap(options, Path(scratch), {"KEELVM_INTO": str(into)})

    return cache.entry(title, [SUITE, *options], fetch)


def files(*names: str) -> list[Path]:
    folder = download("Debian_packages", [_KERNEL_PACKAGE, E2FSCK, *RUNTIME])
    return [next(folder.glob(f"{name}{'-' if name == KERNEL else '_'}*.deb")) for name in names]


def unpack(debs: Sequence[Path], into: Path) -> None:
    for deb in debs:
        tools.run(["dpkg-deb", "--extract", deb, into])
