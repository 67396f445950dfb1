"""Where the room in KEELVM_HOME and the cache has gone."""

import os
import stat
from collections import Counter
from pathlib import Path

from msgspec import Struct

from keelvm_build import cache, store

from .. import home
from . import folders, prune, snapshots, spares, warm


class Usage(Struct):
    kind: str
    count: int | None = None
    size: int = 0
    shared: int = 0  # Of that, what more than one image, sandbox or snapshot has.
    freeable: int = 0  # By a prune.


def by_kind() -> list[Usage]:
    """Each file counts once, for the first kind that has it. So the sizes add up as `du`'s do."""
    places: dict[str, tuple[Path, int | None]] = {
        "images": (store.folder(), None),
        "snapshots": (home.subfolder("snapshots"), len(snapshots.every())),
        "sandboxes": (home.subfolder("sandboxes"), len(folders.every())),
        "warm": (home.subfolder("warm"), len(warm.every())),
        "parts": (cache.folder(), sum(map(len, cache.entries().values()))),
        "other": (home.root(), None),
    }
    named = Counter(layer for digest in store.every() for layer in store.layers(digest))
    users = {
        spares.inode(s): n for one, n in named.items() for s in spares.files_in(store.path(one))
    }
    rows, seen = {}, set()
    for kind, (top, count) in places.items():
        row = rows[kind] = Usage(kind, count)
        for status in spares.files_in(os.path.realpath(top)):
            if (inode := spares.inode(status)) not in seen:
                seen.add(inode)
                links = 0 if stat.S_ISDIR(status.st_mode) else status.st_nlink - (kind == "images")
                row.size += status.st_blocks * 512
                row.shared += status.st_blocks * 512 * (max(links, users.get(inode, 0)) > 1)
    rows["images"].count = len(set(store.every()) - named.keys())
    for spare in prune.unused():
        rows[spare.kind].freeable += spare.size
    return list(rows.values())
