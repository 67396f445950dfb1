"""Which files a warm guest has in its page cache. Its copies then share those pages."""

from pathlib import Path

from keelvm_build import disks, layered
from keelvm_build.images import bases

from ...vmm import remapping
from ...vmm.machine import IMAGE
from ..protocol import Launch

_LIBRARIES = "libbfd libbrotli libc. libcares libcrypto libctf libexpat libffi libgcc libgmp libicu"
_LIBRARIES += " libisl libm. libmpc libmpfr libnghttp2 libnode libpcre2 libssl libstdc++ libtinfo"
_LIBRARIES += " libuv libz"
# The starts of their paths: the shell, git, Python, pip, Node and the C compiler.
_DEFAULT = [f"/usr/bin/{name}" for name in ("bash", "dash", "git", "python3.", "node")]
_DEFAULT += [f"/usr/bin/{{triplet}}-{name}" for name in ("as", "gcc-1", "ld.bfd")]
_DEFAULT += [f"/usr/lib/{{triplet}}/{name}" for name in _LIBRARIES.split()]
_DEFAULT += ["/usr/lib/python3.13/", "/usr/lib/python3/dist-packages/pip/"]
_DEFAULT += [f"/usr/libexec/gcc/{{triplet}}/14/{name}" for name in ("cc1", "collect2")]


def paths(launch: Launch) -> list[str]:
    """Nothing where each copy would get those pages for itself."""
    config, machine = launch.config, launch.machine
    if not machine.may_share or (machine.vmm == "qemu" and remapping.problem(Path())):
        return []
    # A layered harness is a container's whole image, of which little is read.
    harnesses = [Path(n) for n in machine.read_only_disks if n not in (IMAGE, "modules.sqfs")]
    found = [f"{disks.read_manifest(h).mount_point}/" for h in harnesses if not layered.header(h)]
    if config.source == bases.DEFAULT.name:
        found += [path.format(triplet=config.architecture.triplet) for path in _DEFAULT]
    return found + ["/usr/lib/chromium/chromium"] * (config.source == bases.DESKTOP.name)
