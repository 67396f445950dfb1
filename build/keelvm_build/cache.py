"""Built parts, kept under a digest of what they are made from."""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from .host import files, locks

log = logging.getLogger("keelvm")

DOWNLOADS = "downloads"

_SCRATCH = ".scratch-"


def folder() -> Path:
    return files.cache_folder()


def entry(
    name: str,
    inputs: Iterable[str | Path],
    build: Callable[[Path], None],
    *,
    renew: bool = False,
    title: str | None = None,
    quiet: bool = False,
) -> Path:
    """The folder that `build` fills. A `Path` among the inputs counts by its content.

    An entry appears by one rename, so it is whole or absent, however a build ends. With `renew`
    it is built even if it is there, and the old one goes only once that has succeeded. `title` is
    what messages call it, in place of its name. A `quiet` one takes too little time for any.
    """
    path = _path(name, inputs)
    if renew or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with locks.locked(path.parent / f".{name}.lock"):
            if renew or not path.exists():
                _build(name, None if quiet else title or name.replace("_", " "), path, build)
    _mark_used(path)
    return path


def find(name: str, inputs: Iterable[str | Path]) -> Path | None:
    """As `entry`, but it builds nothing."""
    _mark_used(path := _path(name, inputs))
    return path if path.exists() else None


def entries() -> dict[str, list[Path]]:
    """The cache's folders, by their entries' names. A folder's time is that of its last use."""
    found: dict[str, list[Path]] = {}
    for path in folder().glob("[!.]*-" + "[0-9a-f]" * 16):
        found.setdefault(path.name[:-17], []).append(path)
    return found


def discard(path: Path) -> None:
    files.atomic_remove(path, folder(), _SCRATCH)


def downloading(mode: int = fcntl.LOCK_SH) -> AbstractContextManager[None]:
    """Keeps `drop_downloads` away."""
    folder().mkdir(parents=True, exist_ok=True)
    return locks.locked(folder() / f".{DOWNLOADS}.lock", mode=mode)


def drop_downloads() -> None:
    with suppress(BlockingIOError), downloading(fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder() / DOWNLOADS, ignore_errors=True)


def drop_scratch() -> None:
    locks.drop_unheld(folder(), _SCRATCH)


@contextmanager
def scratch() -> Iterator[Path]:
    """For large files, since /tmp may be memory."""
    with locks.held_folder(folder(), _SCRATCH) as path:
        yield path


def _path(name: str, inputs: Iterable[str | Path]) -> Path:
    digest = hashlib.sha256()
    for item in inputs:
        data = item.read_bytes() if isinstance(item, Path) else item.encode()
        digest.update(hashlib.sha256(data).digest())
    return folder() / f"{name}-{digest.hexdigest()[:16]}"


def _mark_used(path: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def _build(name: str, title: str | None, path: Path, build: Callable[[Path], None]) -> None:
    for stale in path.parent.glob(f".{name}.work-*"):
        shutil.rmtree(stale, ignore_errors=True)
    # As warnings, so that a program with no logging set up still says why it is waiting.
    level = logging.WARNING if title else logging.DEBUG
    log.log(level, "building the %s", title or name)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f".{name}.work-", dir=path.parent) as work:
        result = Path(work, "result")
        result.mkdir()
        build(result)
        for item in result.rglob("*"):
            if not item.is_symlink():
                files.sync(item)
        if path.exists():
            path.rename(Path(work, "old"))
        result.rename(path)
    log.log(level, "built the %s in %.1f s", title or name, time.monotonic() - began)
