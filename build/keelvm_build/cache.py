"""Built parts, kept under a digest of what they are made from."""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

log = logging.getLogger("keelvm")


def xdg_folder(own_variable: str, xdg_variable: str, default: str) -> Path:
    if chosen := os.environ.get(own_variable):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get(xdg_variable) or default).expanduser().absolute() / "keelvm"


def folder() -> Path:
    return xdg_folder("KEELVM_CACHE", "XDG_CACHE_HOME", "~/.cache")


def entry(name: str, inputs: Iterable[str | Path], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills. A `Path` among the inputs counts by its content.

    An entry appears by one rename, so it is whole or absent, however a build ends.
    """
    digest = hashlib.sha256()
    for item in inputs:
        data = item.read_bytes() if isinstance(item, Path) else item.encode()
        digest.update(hashlib.sha256(data).digest())
    path = folder() / f"{name}-{digest.hexdigest()[:16]}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent / f".{name}.lock"):
            if not path.exists():
                _build(name, path, build)
    return path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork of this process may hold a copy of `file`.


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _build(name: str, path: Path, build: Callable[[Path], None]) -> None:
    for stale in path.parent.glob(f".{name}.work-*"):
        shutil.rmtree(stale, ignore_errors=True)
    # As warnings, so that a program with no logging set up still says why it is waiting.
    log.warning("building the %s", name.replace("_", " "))
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f".{name}.work-", dir=path.parent) as work:
        result = Path(work, "result")
        result.mkdir()
        build(result)
        for item in result.rglob("*"):
            if not item.is_symlink():
                sync(item)
        result.rename(path)
    log.warning("built the %s in %.1f s", name.replace("_", " "), time.monotonic() - began)
