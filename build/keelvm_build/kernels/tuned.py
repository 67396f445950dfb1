"""Compiling the tuned kernel, from Debian's source and `tuned.config`."""

import os
import tempfile
from pathlib import Path

from .. import cache, debian
from ..host import tools
from ..host.tools import BuildError

# Of their entries in the cache.
NAME = "tuned_kernel"
SOURCE_NAME = "kernel_source"

_SOURCE = "linux-source-6.12"
_FRAGMENT = Path(__file__).with_name("tuned.config")
# Fixed, so that the kernel does not carry the name of whoever built it.
_STAMP = {"KBUILD_BUILD_USER": "keelvm", "KBUILD_BUILD_HOST": "keelvm"}


def elf() -> Path:
    def build(into: Path) -> None:
        _check_toolchain()
        cache.log.warning("this takes about 15 minutes of CPU time, once")
        # Not in the cache's folder: the kernel cannot be built under a path with a space.
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
            source = _unpack(Path(scratch))
            (source / "fragment").write_bytes(_FRAGMENT.read_bytes())
            make = ["make", "-s", "-C", str(source), f"-j{len(os.sched_getaffinity(0))}"]
            tools.run([*make, "allnoconfig", "KCONFIG_ALLCONFIG=fragment"])
            _check_config(source / ".config")
            tools.run([*make, "vmlinux"], env=_STAMP)
            tools.run(["strip", "-o", into / "vmlinux", source / "vmlinux"])

    return cache.entry(NAME, [_SOURCE, *sorted(_options(_FRAGMENT))], build) / "vmlinux"


def _unpack(into: Path) -> Path:
    debian.unpack(list(debian.download(SOURCE_NAME, [_SOURCE]).iterdir()), into)
    tools.run(["bsdtar", "-xf", into / f"usr/src/{_SOURCE}.tar.xz", "-C", into])
    return into / _SOURCE


def _check_toolchain() -> None:
    for name in tools.COMPILER:
        tools.find(name)
    try:
        tools.run(["gcc", "-E", "-"], feed=b"#include <gelf.h>\n")
    except BuildError:
        raise BuildError("gelf.h is not installed. On Debian: apt install libelf-dev") from None


def _check_config(config: Path) -> None:
    """Kconfig drops an option whose dependencies are unmet, and says nothing."""
    if lost := _options(_FRAGMENT) - _options(config):
        raise BuildError(f"the kernel's source did not take {', '.join(sorted(lost))}")


def _options(config: Path) -> set[str]:
    return {line for line in config.read_text().splitlines() if line.startswith("CONFIG_")}
