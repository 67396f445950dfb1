"""Deleting sandboxes' folders, and marking those that a killed process could leave behind.

A folder is first renamed, which removes the sandbox at once and whole. Its files go afterwards.
"""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from . import subfolder

_PREFIX = ".trash-"


def put(path: Path) -> Path:
    """Rename a folder out of use, for `delete`. This needs no free space."""
    discarded = path.with_name(_PREFIX + os.urandom(8).hex())
    path.rename(discarded)
    with suppress(OSError):
        mark(discarded)
    unmark(path)
    return discarded


def is_trash(path: Path) -> bool:
    return path.name.startswith(_PREFIX)


def delete(discarded: Path | None) -> None:
    if discarded:
        shutil.rmtree(discarded, ignore_errors=True)
        if not discarded.exists():
            unmark(discarded)


def delete_all(discarded: list[Path], *, wait: bool) -> None:
    def work() -> None:
        for path in discarded:
            delete(path)

    if wait:
        work()
    elif discarded:
        threading.Thread(target=work, name="keelvm trash", daemon=False).start()


def mark(path: Path) -> None:
    """Have each sweep look at this folder."""
    _mark_of(path).parent.mkdir(exist_ok=True)
    _mark_of(path).touch()


def unmark(path: Path) -> None:
    with suppress(OSError):
        _mark_of(path).unlink()


def is_marked(path: Path) -> bool:
    return _mark_of(path).exists()


def marked() -> list[Path]:
    sandboxes = subfolder("sandboxes")
    return [sandboxes / mark.name for mark in sandboxes.glob(".marks/*")]


def _mark_of(path: Path) -> Path:
    return path.parent / ".marks" / path.name
