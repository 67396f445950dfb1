"""Finding our folders, and changing files so that a crash leaves each whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .locks import held_folder
from .tools import BuildError

DRAFT = ".keelvm-draft-"


def home_folder() -> Path:
    return _xdg_folder("KEELVM_HOME", "XDG_DATA_HOME", "~/.local/share")


def home_subfolder(name: str) -> Path:
    """A folder of KEELVM_HOME. It is private: whoever reaches a VM's socket is root in that VM."""
    if not (path := home_folder() / name).is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def cache_folder() -> Path:
    return _xdg_folder("KEELVM_CACHE", "XDG_CACHE_HOME", "~/.cache")


def _xdg_folder(own_variable: str, xdg_variable: str, default: str) -> Path:
    if chosen := os.environ.get(own_variable):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get(xdg_variable) or default).expanduser().absolute() / "keelvm"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` only if the block succeeds."""
    if path.exists() and not path.is_file():
        raise BuildError(f"cannot write {path}: it is not a regular file")
    if not (path := path.resolve()).parent.is_dir():
        raise BuildError(f"cannot write {path}: there is no folder {path.parent}")
    with held_folder(path.parent, DRAFT) as work:
        draft = work / "draft"
        yield draft
        sync(draft)
        draft.replace(path)


def atomic_remove(path: Path, parent: Path, prefix: str) -> None:
    """Delete a folder, by first renaming it into `parent`. This needs no free space."""
    path.rename(trash := parent / f"{prefix}{os.urandom(8).hex()}")
    sync(path.parent)
    shutil.rmtree(trash, ignore_errors=True)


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
