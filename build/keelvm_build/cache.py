"""Built parts, kept under a digest of what they are made from."""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .tools import BuildError

log = logging.getLogger("keelvm")

_SCRATCH = ".scratch-"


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
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)
    return path


def entries() -> dict[str, list[Path]]:
    """By their names. An entry's time is that of its last use."""
    found: dict[str, list[Path]] = {}
    for path in folder().glob("[!.]*-" + "[0-9a-f]" * 16):
        found.setdefault(path.name[:-17], []).append(path)
    return found


def discard(path: Path) -> None:
    throw_away(path, folder(), _SCRATCH)


def drop_scratch() -> None:
    drop_unheld(folder(), _SCRATCH)


def throw_away(path: Path, parent: Path, prefix: str) -> None:
    """By a rename first, so that it is whole or gone. This needs no free space."""
    path.rename(trash := parent / f"{prefix}{os.urandom(8).hex()}")
    sync(path.parent)
    shutil.rmtree(trash, ignore_errors=True)


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """`path` is a folder, or a file that is made if need be."""
    fd = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork of this process may hold a copy of `fd`.
        os.close(fd)


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        raise BuildError(f"cannot write {path}: it is not a regular file")
    if not (path := path.resolve()).parent.is_dir():
        raise BuildError(f"cannot write {path}: there is no folder {path.parent}")
    with held_folder(path.parent, ".keelvm-draft-") as work:
        draft = work / "draft"
        yield draft
        sync(draft)
        draft.replace(path)


@contextmanager
def scratch() -> Iterator[Path]:
    """For large files, since /tmp may be memory."""
    with held_folder(folder(), _SCRATCH) as path:
        yield path


@contextmanager
def held_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder. One that a killed process left is removed by the next."""
    parent.mkdir(parents=True, exist_ok=True)
    drop_unheld(parent, prefix)
    with ExitStack() as stack:
        with locked(parent):  # From making the folder until holding it.
            path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield path


def drop_unheld(parent: Path, prefix: str) -> None:
    for path in parent.glob(prefix + "*"):
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
            with locked(parent):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)


def stamp(path: Path) -> str:
    """Stands for a large file's content, without reading it."""
    status = path.stat()
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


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
