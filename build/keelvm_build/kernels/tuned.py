"""Compiling the tuned kernel, from Debian's source and the options in `configs/`."""

import os
import shutil
import tempfile
from pathlib import Path

from .. import cache, debian, programs
from ..architectures import HOST, Arch
from ..host import tools
from ..host.tools import BuildError

# Of their entries in the cache.
NAME = "tuned_kernel"
SOURCE_NAME = "kernel_source"

_SOURCE = "linux-source-6.12"
# Fixed, so that the kernel does not carry the name of whoever built it.
_STAMP = {"KBUILD_BUILD_USER": "keelvm", "KBUILD_BUILD_HOST": "keelvm"}


def file(arch: Arch = HOST) -> Path:
    wanted = options(arch)
    prefix = f"{arch.triplet}-" if arch.is_foreign else ""

    def build(into: Path) -> None:
        _check_toolchain(prefix)
        cache.log.warning("this takes about 15 minutes of CPU time, once")
        # Not in the cache's folder: the kernel cannot be built under a path with a space.
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
            source = _unpack(Path(scratch))
            (source / "fragment").write_text("".join(f"{line}\n" for line in wanted))
            make = ["make", "-s", "-C", str(source), f"-j{len(os.sched_getaffinity(0))}"]
            make += [f"ARCH={arch.kernel_arch}", f"CROSS_COMPILE={prefix}"]
            tools.run([*make, "allnoconfig", "KCONFIG_ALLCONFIG=fragment"])
            _check_config(source / ".config", wanted)
            tools.run([*make, (built := source / arch.kernel_file).name], env=_STAMP)
            tools.run([f"{prefix}strip", source / "vmlinux"])
            shutil.copyfile(built, into / "vmlinux")

    return cache.entry(arch.entry(NAME), [_SOURCE, *sorted(wanted)], build) / "vmlinux"


def options(arch: Arch) -> set[str]:
    folder = Path(__file__).with_name("configs")
    return _options(folder / "common.config") | _options(folder / f"{arch.name}.config")


def _unpack(into: Path) -> Path:
    debian.unpack(list(debian.download(SOURCE_NAME, [_SOURCE]).iterdir()), into)
    tools.run([programs.find("bsdtar"), "-xf", into / f"usr/src/{_SOURCE}.tar.xz", "-C", into])
    return into / _SOURCE


def _check_toolchain(prefix: str) -> None:
    needed = ("bc", "bison", "flex", "gcc", "make", "strip", f"{prefix}gcc")
    if missing := [name for name in dict.fromkeys(needed) if not shutil.which(name)]:
        raise BuildError(
            f"the tuned kernel is compiled on this host, which lacks {', '.join(missing)}"
        )
    try:
        tools.run(["gcc", "-E", "-"], feed=b"#include <gelf.h>\n")
    except BuildError:
        raise BuildError("gelf.h is missing: it is in libelf-dev or elfutils-devel") from None


def _check_config(config: Path, wanted: set[str]) -> None:
    """Kconfig drops an option whose dependencies are unmet, and says nothing."""
    if lost := wanted - _options(config):
        raise BuildError(f"the kernel's source did not take {', '.join(sorted(lost))}")


def _options(config: Path) -> set[str]:
    return {line for line in config.read_text().splitlines() if line.startswith("CONFIG_")}
