"""Removing what no sandbox and no snapshot uses: when asked, and to keep within the size limit."""

import fcntl
import logging
import os
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from harness_loader import image
from keelvm_build import cache, disks, results, store
from keelvm_build.host import locks
from keelvm_build.host.tools import BuildError
from keelvm_build.images import tags
from vsock_rpc import InvalidArgument
from vsock_rpc.internal import parse_size

from .. import home
from ..errors import BootError, SandboxError
from ..vmm import layers
from . import folders, images, snapshots, spares, warm
from .spares import Spare

log = logging.getLogger("keelvm")

KINDS = ("images", "warm", "parts", "disks")
LIMIT_VARIABLE = "KEELVM_CACHE_LIMIT"

_SHARE_OF_DISK = 5
_INTERVAL = 300


def unused(kinds: Collection[str] = KINDS) -> list[Spare]:
    """What a prune would remove. A record that cannot be read raises."""
    configs = [folder.config() for folder in folders.every()]
    configs += [snapshots.read(path).config for path in snapshots.every()]
    needed = {digest for config in configs if config for digest in config.digests()}
    before = store.busy_since()
    found = [spare for spare in spares.find(kinds, needed) if spare.last_use < before]
    if "parts" in kinds and (downloads := cache.folder() / cache.DOWNLOADS).exists():
        size = sum(status.st_blocks * 512 for status in spares.files_in(downloads))
        found.append(Spare("parts", downloads, downloads.stat().st_mtime, size))
    return found


def remove_unused(kinds: Collection[str] = KINDS) -> int:
    """Returns the bytes freed. A record that cannot be read stops it before anything goes."""
    folders.sweep(everywhere=True, wait=True)
    with locks.locked(store.users_lock()):  # Starts wait for this, so it has only what needs it.
        freed = _remove(unused(kinds), store.busy_since())
        if "warm" in kinds:
            warm.forget_wanted()
    cache.drop_scratch()
    tags.drop_drafts()
    for folder in (None, *folders.every()):
        snapshots.drop_drafts(folder)
    return freed + sum(map(_merge_layers, folders.every() if "disks" in kinds else ()))


def remove_images(digests: Collection[str], kept: Collection[str]) -> int:
    """Remove those, their warm guests, and the layers that only they have. Returns the bytes freed.

    The images that are `kept` stay, as do those that are in use.
    """
    going = set(digests) - images.digests() - set(kept)
    guests = []
    for path in warm.every():
        with suppress(SandboxError):
            guests += [path] * (snapshots.read(path).config.image in going)
    before = store.busy_since()
    freed = _remove([spare for spare in spares.find(["warm"]) if spare.path in guests], before)
    going |= {one for one in store.every() if _is_made_of(one, going)}
    others = set(store.every()) - going.union(*map(store.layers, going))
    return freed + _remove(spares.find(["images"], others), before)


def _is_made_of(digest: str, sources: Collection[str]) -> bool:
    """Whether it is one of those images in another form: as one file, or as a harness."""
    named, joined = (
        store.layers(digest),
        (results.find("joined", [s], is_use=False) for s in sources),
    )
    is_harness = named and not disks.read_file(store.path(digest), image.PATH)
    return digest in joined or bool(is_harness and named in map(store.layers, sources))


def limit() -> int:
    """The most room for what can be fetched or built again."""
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return shutil.disk_usage(store.folder()).total // _SHARE_OF_DISK
    try:
        return parse_size(text)
    except InvalidArgument as error:
        raise SandboxError(f"{LIMIT_VARIABLE}: {error}") from None


def keep_limit() -> None:
    """If anything is new, remove the least recently used until the rest is within `limit`."""
    allowed, note = limit(), home.root() / ".within-limit"
    growing = store.folder() / ".uses", home.subfolder("warm")
    # Also from time to time, since a sandbox that ends leaves its image unused.
    state = [
        allowed,
        time.time() // _INTERVAL,
        *(path.stat().st_mtime_ns for path in growing if path.exists()),
    ]
    with suppress(OSError):
        if note.read_text() == str(state):
            return
    # It is not waited for, and a full disk or a prune in between must not fail a start.
    with suppress(OSError), locks.locked(note, mode=fcntl.LOCK_EX | fcntl.LOCK_NB):
        before, found = store.busy_since(), spares.find(KINDS)
        excess, going = sum(spare.size for spare in found) - allowed, []
        for spare in found:
            if excess > 0 and spare.last_use < before:
                going.append(spare)
                excess -= spare.size
        if going:
            _remove(going, before)
        note.write_text(str(state) if excess <= 0 else "")


def refresh_cache() -> None:
    """Fetch Debian's updates. Starts wait meanwhile, since it replaces files that they read."""
    from keelvm_build import updates  # Each start imports this module.

    with locks.locked(store.users_lock()):
        updates.refresh()


def _remove(going: Sequence[Spare], before: float) -> int:
    """Remove them, but for any that was used since `before`. Returns the bytes freed."""
    for kind, path, *_ in going:
        with suppress(FileNotFoundError):
            if path == cache.folder() / cache.DOWNLOADS:
                cache.drop_downloads()
            elif kind != "images" and path.stat().st_mtime < before:
                (warm.discard if kind == "warm" else cache.discard)(path)
    store.drop({path.name for kind, path, *_ in going if kind == "images"}, images.digests, before)
    results.drop_dangling()
    return sum(spare.size for spare in going if not spare.path.exists())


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
