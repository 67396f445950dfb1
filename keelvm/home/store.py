"""Immutable copies of read-only files, named by content and hard-linked into sandboxes."""

import hashlib
import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from keelvm_build.host import locks
from keelvm_build.host.files import stamp, sync

from . import subfolder


def add(source: Path) -> str:
    """Copy a file in, if its content is new, and return its digest."""
    if source.parent == (store := subfolder("store")) and source.exists():
        return source.name
    # A note of each source file saves reading a large image again at every start.
    note = store / _note_name(source)
    if not note.exists():
        with locks.locked(store / ".lock"):
            if not note.exists():
                digest = _copy(source, store)
                note.unlink(missing_ok=True)
                note.symlink_to(digest)
    return os.readlink(note)


def adopt(file: Path, digest: str) -> None:
    """Take in a file on the same filesystem, which has that digest and is never written again."""
    file.chmod(0o444)
    sync(file)
    with suppress(FileExistsError):
        path(digest).hardlink_to(file)


def link(digest: str, target: Path) -> None:
    stored = path(digest)
    if target.exists() and (not stored.exists() or target.samefile(stored)):
        return
    draft = target.with_name(".link")
    draft.unlink(missing_ok=True)
    draft.hardlink_to(stored)
    draft.replace(target)


def path(digest: str) -> Path:
    return subfolder("store") / digest


def has(source: Path) -> bool:
    return (subfolder("store") / _note_name(source)).exists()


def users_lock() -> Path:
    """A prune holds it alone. A start shares it, from adding its files until it links to them."""
    return subfolder("store") / ".users"


def keep_only(named: Container[str | None]) -> None:
    """Remove each file that is not named, unless a sandbox or a snapshot links to it."""
    store = subfolder("store")
    for file in store.glob("[!.]*"):
        if file.name not in named and file.stat().st_nlink == 1:
            file.unlink()
    for note in store.glob(".from-*"):
        if not note.exists():
            note.unlink()


def _note_name(source: Path) -> str:
    return f".from-{stamp(source)}"


def _copy(source: Path, store: Path) -> str:
    draft = store / ".draft"
    draft.unlink(missing_ok=True)
    shutil.copyfile(source, draft)
    with open(draft, "rb") as file:  # The copy, since the source may change under us.
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if (store / digest).exists():
        draft.unlink()
    else:
        draft.chmod(0o444)
        sync(draft)
        draft.rename(store / digest)
    return digest
