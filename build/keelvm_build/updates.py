"""How old the cache's copies of Debian's packages are, and replacing them."""

import os
import re
import time

from . import cache, debian, virtiofsd
from .docker import disk as docker
from .images import bases, making
from .kernels import modules, tuned


def age() -> float | None:
    """Seconds since the oldest download that is in use, or None if there is none."""
    entries = cache.entries()
    names = entries.keys() & {debian.BOOT_PACKAGES, *(base.entry for base in bases.ALL)}
    in_use = [max(entries[name], key=os.path.getmtime) for name in names]
    # A folder's own time is that of its last use.
    times = [max(map(os.path.getmtime, path.iterdir()), default=0.0) for path in in_use]
    return max(0.0, time.time() - min(times)) if times else None


def refresh() -> None:
    """Download again what the cache has from Debian. If a download fails, the old part stays.

    The kernel and the runtime are cached by their packages' versions, so they follow at next use.
    """
    entries = cache.entries()
    if entries.keys() & {debian.BOOT_PACKAGES, tuned.NAME}:
        debian.boot_packages(renew=True)
    for part in (virtiofsd, modules, docker):
        if part.PACKAGES in entries:
            part.packages(renew=True)
    for base in bases.ALL:
        if base.entry in entries:
            making.base_image(base, renew=True)
    for path in entries.get(tuned.SOURCE_NAME, ()):
        cache.discard(path)
    for path in entries.get(tuned.NAME, ()):
        version = re.findall(r"[\d.]+", debian.files(debian.KERNEL)[0].name)[0]
        banner = re.search(rb"Linux version ([\d.]+)", (path / "vmlinux").read_bytes())
        if not banner or banner[1].decode() != version:
            cache.log.warning("the tuned kernel is compiled again at its next use, as %s", version)
            cache.discard(path)
