"""The cache of Dockerfiles' steps: each is a builder's disk, as a saved machine."""

import os
from contextlib import suppress
from pathlib import Path

from keelvm_build.host import locks

from . import snapshots, subfolder


def builder(key: str) -> Path:
    return subfolder("builds") / key


def keep_builder(draft: Path, key: str) -> None:
    with locks.locked(subfolder("builds") / ".lock"):
        discard(builder(key))
        snapshots.publish(draft, builder(key))
        os.utime(builder(key))


def discard(path: Path) -> None:
    with suppress(FileNotFoundError):
        snapshots.remove(path)


def every() -> list[Path]:
    return list(subfolder("builds").glob("[!.]*"))
