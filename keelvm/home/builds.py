"""The cache of Dockerfile builds: each context's builder as a saved machine, and the results."""

import os
from contextlib import suppress
from pathlib import Path

from keelvm_build.host import locks

from . import snapshots, store, subfolder

MAX_TOTAL = 20 << 30


def builder(key: str) -> Path:
    return subfolder("builds") / key


def keep_builder(draft: Path, key: str) -> None:
    """Those that were used longest ago go to make room, and this one if it is too large itself."""
    with locks.locked(subfolder("builds") / ".lock"):
        discard(builder(key))
        snapshots.publish(draft, builder(key))
        os.utime(builder(key))
        total = 0
        for path in sorted(_builders(), key=os.path.getmtime, reverse=True):
            if total + (size := snapshots.space_used(path)) > MAX_TOTAL:
                discard(path)
            else:
                total += size


def result(key: str) -> str | None:
    """The digest of the image that a build with that key has made, if the store still has it."""
    note = subfolder("builds") / f".result-{key}"
    return note.readlink().name if note.exists() else None


def keep_result(key: str, digest: str) -> None:
    note = subfolder("builds") / f".result-{key}"
    note.unlink(missing_ok=True)
    with suppress(FileExistsError):  # The same build has just ended elsewhere.
        note.symlink_to(os.path.relpath(store.path(digest), note.parent))


def discard(path: Path) -> None:
    with suppress(FileNotFoundError):
        snapshots.remove(path)


def clear() -> None:
    for path in _builders():
        discard(path)
    for note in subfolder("builds").glob(".result-*"):
        note.unlink()


def _builders() -> list[Path]:
    return list(subfolder("builds").glob("[!.]*"))
