"""Immutable files in KEELVM_HOME, named by content and hard-linked into sandboxes.

A file can be dropped once nothing links to it. Whoever needs one before it can link to it does so
within `using`, and gets its digest from `add`, `adopt` or `use`. Those note the time, and `drop`
spares what has been used since the oldest such block began.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from . import layered
from .host import locks
from .host.files import home_subfolder, stamp, sync
from .host.tools import BuildError

_DRAFT = ".draft-"
_USER = ".user-"


def folder() -> Path:
    return home_subfolder("store")


def path(digest: str) -> Path:
    return folder() / digest


def add(source: Path) -> str:
    """Copy a file in, if its content is new, and return its digest."""
    if source.parent == folder() and use(source.name):
        return source.name
    # A note of each source file saves reading a large image again at every start.
    note = _note(source)
    if not (note.exists() and use(os.readlink(note))):
        with locks.locked(folder() / ".lock"):
            if not (note.exists() and use(os.readlink(note))):
                with draft() as copy:
                    digest = adopt(shutil.copyfile(source, copy))  # The source may still change.
                note.unlink(missing_ok=True)
                note.symlink_to(digest)
    return os.readlink(note)


@contextmanager
def draft() -> Iterator[Path]:
    """Where to write a file for `adopt`."""
    with locks.held_folder(folder(), _DRAFT) as work:
        yield work / "file"


def adopt(file: Path, digest: str | None = None) -> str:
    """Take in a file on the same filesystem, which is never written again. Returns its digest."""
    digest = digest or digest_of(file)
    if not use(digest):
        file.chmod(0o444)
        sync(file)
        with locks.locked(_uses()), suppress(FileExistsError):
            _note_use(digest)
            path(digest).hardlink_to(file)
        sync(folder())
    return digest


def digest_of(file: Path) -> str:
    """A link to one of the store's files is not read."""
    if (status := file.stat()).st_nlink > 1:
        with os.scandir(folder()) as entries:
            for entry in entries:
                if entry.inode() == status.st_ino and os.path.samestat(entry.stat(), status):
                    return entry.name
    with open(file, "rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def has(digest: str) -> bool:
    """Whether it has that file, and the layers that it names."""
    return path(digest).exists() and all(path(layer).exists() for layer in layers(digest))


def use(digest: str, *, ahead: float = 0) -> bool:
    """Whether the store has the file, which then counts as used now or `ahead` seconds later."""
    with locks.locked(_uses(), mode=fcntl.LOCK_SH):
        if is_there := has(digest):
            with suppress(OSError):  # The disk may be full.
                _note_use(digest, ahead)
    return is_there


def last_use(digest: str) -> float:
    with suppress(FileNotFoundError):
        return (_uses() / digest).stat().st_mtime
    return 0.0


def layers(digest: str) -> list[str]:
    """A client may have uploaded any bytes, and one such file must not stop a prune."""
    with suppress(BuildError, FileNotFoundError):
        return layered.layers(path(digest))
    return []


def size(image: Path) -> int:
    """With its layers."""
    return sum(file.stat().st_size for file in (image, *map(path, layered.layers(image))))


def every() -> list[str]:
    return [name for name in os.listdir(folder()) if not name.startswith(".")]


def link(digest: str, target: Path) -> None:
    stored = path(digest)
    if target.exists() and (not stored.exists() or target.samefile(stored)):
        return
    draft = target.with_name(".link")
    draft.unlink(missing_ok=True)
    draft.hardlink_to(stored)
    draft.replace(target)


def users_lock() -> Path:
    """A prune holds it alone. A start shares it, from adding its files until it links to them."""
    return folder() / ".users"


def user() -> AbstractContextManager[Path]:
    """As `using`, but a prune does not wait for it, and may remove the cache's entries."""
    return locks.held_folder(folder(), _USER)


@contextmanager
def using() -> Iterator[None]:
    with locks.locked(users_lock(), mode=fcntl.LOCK_SH), user():
        yield


def busy_since() -> float:
    """What has been used since then may still be needed."""
    locks.drop_unheld(folder(), _USER)
    times = [time.time()]
    for held in folder().glob(f"{_USER}*"):
        with suppress(FileNotFoundError):
            times.append(held.stat().st_mtime)
    return min(times)


def drop(digests: Container[str], named: Callable[[], Collection[str]], before: float) -> None:
    """Remove those files, unless one has a link, is `named`, or has been used since `before`.

    A layer also stays for an image that stays. Images go first, so a kill leaves none broken.
    """
    with locks.locked(_uses()):
        stored, kept = {one: layers(one) for one in every()}, set(named())
        for one in stored:
            if one not in digests or last_use(one) >= before or path(one).stat().st_nlink > 1:
                kept.add(one)
        kept.update(*(stored.get(one, ()) for one in [*kept]))
        for one in sorted(stored.keys() - kept, key=lambda one: not stored[one]):
            path(one).unlink()
        for note in _uses().iterdir():
            if not path(note.name).exists():
                note.unlink()
    locks.drop_unheld(folder(), _DRAFT)
    for note in folder().glob(".from-*"):
        if not note.exists():
            note.unlink(missing_ok=True)


def _note(source: Path) -> Path:
    return folder() / f".from-{stamp(source)}"


def _note_use(digest: str, ahead: float = 0) -> None:
    """Mark a use by the clock that `busy_since` reads, which a file's own time lags behind."""
    when = max(last_use(digest), time.time() + ahead)
    (_uses() / digest).touch()
    os.utime(_uses() / digest, (when, when))


def _uses() -> Path:
    """An empty file for each of the store's, whose time is that of the last use."""
    (uses := folder() / ".uses").mkdir(exist_ok=True)
    return uses
