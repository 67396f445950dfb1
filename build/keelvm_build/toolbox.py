"""A harness with what a coding agent needs and an image may lack, such as git and Node.

They are Debian's programs with Debian's libraries, so they run on any image.
"""

import shutil
from pathlib import Path

from harness_loader import manifest

from . import architectures, cache, debian, disks, programs
from .architectures import Arch
from .host import tools

NAME = "toolbox"
# It is as long as `_NODE_MODULES`, which it replaces inside Node's library.
MOUNT = "/opt/keelvm-tools"

_NODE_MODULES = "/usr/share/nodejs"
_PACKAGES = ("bash", "git", "nodejs", "python3", "ripgrep", "util-linux")
_PROGRAMS = ("bash", "git", "node", "python3", "rg", "setpriv")
_UNUSED = ("usr/share/doc", "usr/share/locale", "usr/share/man", "usr/share/perl", "usr/sbin")


def harness(arch: Arch, *, renew: bool = False) -> Path:
    def build(into: Path) -> None:
        with cache.scratch() as scratch:
            debian.extract(debian.read_index(arch).closure(_PACKAGES), root := scratch / "root")
            (top := scratch / "top").mkdir()
            (root / "usr").rename(top / "usr")
            _relocate(top, arch)
            (top / manifest.FILENAME).write_text(f'name = "keelvm-tools"\nmount = "{MOUNT}"\n')
            top.chmod(0o755)
            disks.harness(top, into / "disk")

    return (
        cache.entry(arch.entry(NAME), [debian.SUITE, Path(__file__)], build, renew=renew) / "disk"
    )


def _relocate(top: Path, arch: Arch) -> None:
    for name in _UNUSED:
        shutil.rmtree(top / name, ignore_errors=True)
    binaries = {(top / "usr/bin" / name).resolve() for name in _PROGRAMS}
    for path in (top / "usr/lib/git-core").iterdir():
        if not path.is_symlink() and path.is_file() and architectures.of_elf(path.read_bytes()):
            binaries.add(path)
    libraries = f"{MOUNT}/{arch.libraries}"
    for program in binaries:
        tools.run(
            [
                programs.find("patchelf"),
                "--set-interpreter",
                f"{libraries}/{arch.loader_name}",
                program,
            ]
        )
        # The old-style RPATH also holds for what the libraries load in turn.
        tools.run([programs.find("patchelf"), "--force-rpath", "--set-rpath", libraries, program])
    [node] = (top / arch.libraries).glob("libnode.so.*")
    node.write_bytes(node.read_bytes().replace(_NODE_MODULES.encode(), MOUNT.encode()))
    for module in (top / _NODE_MODULES.lstrip("/")).iterdir():
        (top / module.name).symlink_to(module.relative_to(top))
