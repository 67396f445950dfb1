"""How old the cache's copies of Debian's packages are, and replacing them."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import architectures, bundles, cache, debian, toolbox
from .architectures import Arch
from .docker import disk as docker
from .images import bases, making
from .kernels import modules, tuned


def age() -> float | None:
    """Seconds since the oldest download that is in use, or None if there is none."""
    entries = cache.entries()
    parts = [debian.BOOT_PACKAGES, *(base.entry for base in bases.ALL)]
    names = entries.keys() & {arch.entry(part) for arch in architectures.ALL for part in parts}
    in_use = [max(entries[name], key=os.path.getmtime) for name in names]
    # A folder's own time is that of its last use.
    times = [max(map(os.path.getmtime, path.iterdir()), default=0.0) for path in in_use]
    return max(0.0, time.time() - min(times)) if times else None


def refresh() -> None:
    """Download again what the cache has from Debian. If a download fails, the old part stays.

    The kernel and the runtime are cached by their packages' versions, so they follow at next use.
    """
    entries = cache.entries()
    for package in bundles.every():
        bundles.update(package)
    for arch in architectures.ALL:
        _refresh(arch, entries)


def _refresh(arch: Arch, entries: Mapping[str, Sequence[Path]]) -> None:
    if entries.keys() & {arch.entry(debian.BOOT_PACKAGES), arch.entry(tuned.NAME)}:
        debian.boot_packages(arch, renew=True)
    for part in (modules, docker):
        if arch.entry(part.PACKAGES) in entries:
            part.packages(arch, renew=True)
    if arch.entry(toolbox.NAME) in entries:
        toolbox.harness(arch, renew=True)
    for base in bases.ALL:
        if arch.entry(base.entry) in entries:
            making.base_image(base, arch, renew=True)
    for path in entries.get(arch.entry(tuned.SOURCE_NAME), ()):
        cache.discard(path)
    for path in entries.get(arch.entry(tuned.NAME), ()):
        version = re.findall(r"[\d.]+", debian.files(debian.KERNEL, arch=arch)[0].name)[0]
        banner = re.search(rb"Linux version ([\d.]+)", (path / "vmlinux").read_bytes())
        if not banner or banner[1].decode() != version:
            cache.log.warning("the tuned kernel is compiled again at its next use, as %s", version)
            cache.discard(path)
