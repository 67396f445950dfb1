"""Debian 13's packages, whatever the host runs."""

import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .architectures import HOST, Arch
from .host import namespaces, tools
from .host.tools import Argument, BuildError

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
BOOT_PACKAGES = "Debian_packages"  # The name of their entry in the cache.
# With these, mmdebstrap runs no program of the new root, and needs no privilege.
ONLY_EXTRACT = ("--mode=chrootless", "--skip=check/chrootless", "--variant=extract")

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
_KERNEL_PACKAGE = "$(apt-cache depends linux-image-cloud-{} | sed -n 's/.*Depends: //p')"
# Parts of the names of the keys that sign the suite.
_SIGNERS = (b"(13/trixie)", b"(12/bookworm)")
_APT_HELPER = "/usr/lib/apt/apt-helper"


def bootstrap(
    options: Sequence[Argument],
    target: Path,
    env: dict[str, str] | None = None,
    *,
    mounts: bool = False,
    arch: Arch = HOST,
) -> None:
    """Run mmdebstrap. With `mounts`, programs in the new root have a working /dev and /proc."""
    command = [*_mmdebstrap(mounts), f"--architectures={arch.name}", *_trust(), *options]
    with tools.explained_by(check_keyring):
        tools.run([*command, SUITE, target, *_sources()], env=env, title="mmdebstrap")


def check_keyring() -> None:
    if not KEYRING.exists():
        raise BuildError(f"{KEYRING} is missing. On Debian: apt install debian-archive-keyring")
    if not any(signer in KEYRING.read_bytes() for signer in _SIGNERS):
        raise BuildError(f"{KEYRING} is too old for Debian 13: it takes version 2023.3 or later")


def _mmdebstrap(mounts: bool) -> list[str]:
    """Its mounts are in a namespace, so that none is left if it is killed."""
    program = tools.find("mmdebstrap")
    if mounts and os.geteuid():
        return [program, "--skip=chroot/mount/sys"]
    if mounts and namespaces.root_can_mount():
        # Root's mounts would propagate out of mmdebstrap's own namespace.
        return ["unshare", "--mount", program, "--mode=unshare", "--skip=chroot/mount/sys"]
    return [program, "--skip=chroot/mount"]  # As root, it still makes the device nodes.


def _trust() -> list[str]:
    """Name the keyring where apt does not trust it, as on Ubuntu. mmdebstrap would need gpg."""
    setting = tools.run(["apt-config", "shell", "keys", "Dir::Etc::trustedparts/d"])
    keys = Path(shlex.split(os.fsdecode(setting))[0].removeprefix("keys="))
    is_trusted = any(keys.glob("debian-archive-*"))
    return [] if is_trusted or not KEYRING.exists() else [f"--keyring={KEYRING}"]


def _sources() -> list[str]:
    """Given a mirror's URL, mmdebstrap itself would take only the main suite from it."""
    mirror = os.environ.get("KEELVM_DEBIAN_MIRROR", "").strip()
    if "://" not in mirror or mirror.startswith("deb "):  # None, or the user's own list.
        return [mirror] if mirror else []
    sources, base = [mirror], mirror.rstrip("/")
    places = {f"{SUITE}-updates": [base], f"{SUITE}-security": [f"{base}-security", base]}
    for suite, urls in places.items():
        if url := next((url for url in urls if _has_suite(url, suite)), None):
            sources.append(f"deb {url} {suite} main")
        else:
            cache.log.warning(
                "found no %s at KEELVM_DEBIAN_MIRROR, so its fixes are left out. To keep them, "
                "set that variable to the path of a sources.list file that names every suite",
                suite,
            )
    return sources


def _has_suite(url: str, suite: str) -> bool:
    """Asked through apt, so that its proxy and its passwords apply."""
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch, "Release")
        command = [_APT_HELPER, "-o", "Acquire::Retries=1", "download-file"]
        tools.run([*command, f"{url}/dists/{suite}/Release", release], fine=(0, 100))
        return release.exists() and f"Codename: {suite}".encode() in release.read_bytes()


def download(
    title: str, packages: Sequence[str], arch: Arch = HOST, *, renew: bool = False
) -> Path:
    """A folder with the .deb files of just these packages, and none that they depend on."""
    # mmdebstrap sets up apt for us, and for that has to be given something small to extract.
    hook = f"""set -e
        export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
        cd "$KEELVM_INTO"
        apt-get -o APT::Sandbox::User="$(id -un)" download {" ".join(packages)}
    """
    options = [*ONLY_EXTRACT, "--include=gcc-14-base", f"--extract-hook={hook}"]

    def fetch(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            bootstrap(options, Path(scratch), {"KEELVM_INTO": str(into)}, arch=arch)
        for deb in into.iterdir():
            deb.touch()  # apt gave it the server's date, and its age counts from the download.

    return cache.entry(arch.entry(title), [SUITE, *options], fetch, renew=renew)


def boot_packages(arch: Arch = HOST, *, renew: bool = False) -> Path:
    names = [_KERNEL_PACKAGE.format(arch.name), E2FSCK, *RUNTIME]
    return download(BOOT_PACKAGES, names, arch, renew=renew)


def files(*names: str, arch: Arch = HOST) -> list[Path]:
    folder = boot_packages(arch)
    return [next(folder.glob(f"{name}{'-' if name == KERNEL else '_'}*.deb")) for name in names]


def unpack(debs: Sequence[Path], into: Path) -> None:
    for deb in debs:
        tools.run(["dpkg-deb", "--extract", deb, into])
