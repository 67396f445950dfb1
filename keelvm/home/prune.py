"""Removing what no sandbox and no snapshot uses."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from keelvm_build import architectures, cache, disks, updates
from keelvm_build.host import locks
from keelvm_build.host.tools import BuildError
from keelvm_build.images import containers, making

from .. import home
from ..errors import BootError
from ..vmm import layers
from . import builds, folders, images, snapshots, store, warm

log = logging.getLogger("keelvm")

# Made from a user's own image or kernel, so a newer one does not replace an older one.
_USERS_OWN = ["copy_of_your_kernel", disks.BASE_DISK]
_USERS_OWN += [arch.entry(making.PULLED_IMAGE) for arch in architectures.ALL]


def remove_unused() -> int:
    """Returns the bytes freed. A record that cannot be read stops it before anything goes."""
    before = _space_used()
    folders.sweep(everywhere=True, wait=True)
    with locks.locked(store.users_lock()):  # Starts wait for this, so it has only what needs it.
        configs = [folder.config() for folder in folders.every()]
        configs += [snapshots.read(path).config for path in snapshots.every()]
        for path in warm.every():
            warm.discard(path)
        builds.clear()
        used = {digest for config in configs if config for digest in config.digests()}
        store.keep_only(used | {link.readlink().name for link in images.every().values()})
        _prune_cache()
    for folder in (None, *folders.every()):
        snapshots.drop_drafts(folder)
    return max(0, before - _space_used()) + sum(map(_merge_layers, folders.every()))


def refresh_cache() -> None:
    """Fetch Debian's updates. Starts wait meanwhile, since it replaces files that they read."""
    with locks.locked(store.users_lock()):
        updates.refresh()


def _merge_layers(folder: folders.Folder) -> int:
    """Drop what removed snapshots have left in a disk, and return the bytes freed.

    A start of this sandbox would fail on the folder's lock, so it waits for another.
    """
    before = layers.space_used(folder.path)
    try:
        with suppress(FileNotFoundError), locks.locked(folder.disk_lock):  # It may be removed.
            if not folder.in_use() and folder.config():
                layers.tidy(folder.path)
                layers.merge_unshared(folder.path)
    except (BootError, BuildError, OSError) as error:
        log.warning("the disk of %s is left as it is: %s", folder.name, error)
    return max(0, before - layers.space_used(folder.path))


def _prune_cache() -> None:
    """Of each part, the one last used stays."""
    cache.drop_scratch()
    cache.drop_downloads()
    shutil.rmtree(cache.folder() / containers.BLOBS, ignore_errors=True)
    for name, entries in cache.entries().items():
        if name in _USERS_OWN:
            unused = [path for path in entries if not any(map(store.has, path.iterdir()))]
        else:
            unused = sorted(entries, key=os.path.getmtime)[:-1]
        for path in unused:
            cache.discard(path)


def _space_used() -> int:
    blocks = {}
    for top in (cache.folder(), *map(home.subfolder, ("store", "warm", "builds"))):
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    blocks[status.st_dev, status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512
