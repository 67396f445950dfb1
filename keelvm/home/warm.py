"""The cache of guests that have booted and have not been configured."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from keelvm_build.host import locks

from . import snapshots, subfolder

MAX_TOTAL = 4 << 30

_STAMPS = "stamps"
_WANTED = ".wanted-"


def path_for(*parts: object) -> Path:
    return subfolder("warm") / hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def was_wanted(path: Path) -> bool:
    """Whether this was asked before, about that guest."""
    try:
        path.with_name(_WANTED + path.name).touch(exist_ok=False)
    except FileExistsError:
        return True
    return path.exists()


def forget_wanted() -> None:
    for note in subfolder("warm").glob(f"{_WANTED}*"):
        note.unlink(missing_ok=True)


def is_intact(path: Path) -> bool:
    """Whether it is there, and as it was made."""
    with suppress(OSError):
        if (path / _STAMPS).read_bytes() == _stamps(path):
            os.utime(path)
            return True
    return False


def publish(draft: Path, path: Path) -> None:
    """Move a snapshot into the cache. Those that were used longest ago are removed to make room."""
    (draft / _STAMPS).write_bytes(_stamps(draft))
    discard(path)
    snapshots.publish(draft, path)
    with locks.locked(subfolder("warm") / ".lock"):
        total = snapshots.space_used(path)
        for other in sorted(set(every()) - {path}, key=os.path.getmtime, reverse=True):
            total += snapshots.space_used(other)
            if total > MAX_TOTAL:
                discard(other)


def discard(path: Path) -> None:
    with suppress(FileNotFoundError):
        snapshots.remove(path)


def every() -> list[Path]:
    return list(subfolder("warm").glob("[!.]*"))


def _stamps(path: Path) -> bytes:
    files = {file.name: file.stat() for file in sorted(path.iterdir()) if file.name != _STAMPS}
    return msgspec.json.encode({name: (s.st_size, s.st_mtime_ns) for name, s in files.items()})
