"""What can be fetched or built again, and what removing it would free."""

import os
import stat
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from keelvm_build import cache, store

from . import images, root, warm

Kind = Literal["images", "warm", "parts"]
Inode = tuple[int, int]

# No entry of these replaces another. The first is quick to make, and past releases left the rest.
_ALL_SPARE = ("copy_of_your_kernel", "pulled_image", "base_disk", "blobs")


class Spare(NamedTuple):
    kind: Kind
    path: Path  # A file of the store, or a folder.
    last_use: float
    size: int  # What removing it frees, once those before it have gone.


def find(kinds: Container[str], needed: Iterable[str | None] = ()) -> list[Spare]:
    """Those that can go together, the least recently used first.

    `needed` are files of the store that must stay though nothing may link to them.
    """
    folders: list[tuple[Kind, Path]] = [("warm", path) for path in warm.every()]
    folders += [("warm", path) for path in root().glob("builds")]  # The builders of a past release.
    folders += [("parts", path) for path in _replaced_parts()]
    times = {}
    for kind, path in folders:
        with suppress(FileNotFoundError):
            times[kind, path] = path.stat().st_mtime
    contents = {(kind, path): [*files_in(path)] for kind, path in times if kind in kinds}
    links = Counter(inode(status) for files in contents.values() for status in files)
    if "images" in kinds:
        held = {
            inode(s): times[key]
            for key in sorted(contents, key=times.__getitem__)
            for s in contents[key]
        }
        for digest, (used, status) in _unused_files(links, held, needed).items():
            times["images", store.path(digest)] = used
            contents["images", store.path(digest)] = [status]
    found, gone = [], Counter[Inode]()
    # Of those last used together, a folder goes before its image, and that before its layers.
    order = {k: (times[k], k[0] == "images", not store.layers(k[1].name)) for k in contents}
    for key in sorted(order, key=order.__getitem__):
        size = 0
        for status in contents[key]:
            gone[inode(status)] += 1
            if stat.S_ISDIR(status.st_mode) or gone[inode(status)] == status.st_nlink:
                size += status.st_blocks * 512
        found.append(Spare(*key, times[key], size))
    return found


def files_in(path: str | Path) -> Iterator[os.stat_result]:
    """With the folders, and `path` itself. What is removed meanwhile is left out."""
    pending = [os.fspath(path)]
    while pending:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            yield (status := os.lstat(current := pending.pop()))
            if stat.S_ISDIR(status.st_mode):
                pending += [f"{current}/{name}" for name in os.listdir(current)]


def inode(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def _unused_files(
    links: Counter[Inode], held: dict[Inode, float], needed: Iterable[str | None]
) -> dict[str, tuple[float, os.stat_result]]:
    """With their last use. `links` are those that go too, and `held` when they were last used."""
    found = {}
    for digest in store.every():
        with suppress(FileNotFoundError):
            status = store.path(digest).stat()
            found[digest] = max(store.last_use(digest), held.get(inode(status), 0)), status
    kept = {*needed, *images.digests()}
    kept |= {one for one, (_, s) in found.items() if s.st_nlink > 1 + links[inode(s)]}
    for digest, (used, _) in [*found.items()]:
        for layer in found.keys() & store.layers(digest):
            found[layer] = max(found[layer][0], used), found[layer][1]
            if digest in kept:
                kept.add(layer)
    return {digest: value for digest, value in found.items() if digest not in kept}


def _replaced_parts() -> Iterator[Path]:
    """The cache's old versions of each part: all but the one that was used last."""
    for name, entries in (cache.entries() | {"blobs": [*cache.folder().glob("blobs")]}).items():
        with suppress(FileNotFoundError):
            by_use = sorted(entries, key=os.path.getmtime)
            yield from by_use if name.startswith(_ALL_SPARE) else by_use[:-1]
