"""Which files of the store were made from which inputs, so that they need not be made again.

A note does not keep its files in the store.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import msgspec

from . import store
from .host import locks
from .host.files import home_subfolder


def made(kind: str, inputs: Sequence[object], make: Callable[[], str]) -> str:
    """The digest that `make` returns. Of several callers at once, one calls it."""
    if digest := find(kind, inputs):
        return digest
    with making(kind, inputs):
        if not (digest := find(kind, inputs)):
            keep(kind, inputs, [digest := make()])
    return digest


def find(kind: str, inputs: Sequence[object], *, is_use: bool = True) -> str | None:
    """For a result that is one file."""
    found = _read(_note(kind, inputs), store.use if is_use else store.has)
    return found[0] if found else None


def find_all(kind: str, inputs: Sequence[object]) -> list[str] | None:
    return _read(_note(kind, inputs), store.use)


def keep(kind: str, inputs: Sequence[object], digests: Sequence[str]) -> None:
    with store.draft() as draft:
        draft.write_bytes(msgspec.json.encode(digests))
        draft.replace(_note(kind, inputs))


def making(kind: str, inputs: Sequence[object]) -> AbstractContextManager[None]:
    """Keeps others from making the same. A caller that needs several takes them in sorted order."""
    return locks.locked_byte(_folder() / ".lock", int(_note(kind, inputs).name[:15], 16))


def drop_dangling() -> None:
    for note in _folder().glob("[!.]*"):
        if not _read(note, lambda digest: store.path(digest).exists()):
            note.unlink(missing_ok=True)


def _read(note: Path, is_there: Callable[[str], bool]) -> list[str] | None:
    with suppress(FileNotFoundError, ValueError):  # A crash may have left it empty.
        digests = msgspec.json.decode(note.read_bytes(), type=list[str])
        if all(map(is_there, digests)):
            return digests
    return None


def _note(kind: str, inputs: Sequence[object]) -> Path:
    return _folder() / hashlib.sha256(msgspec.json.encode([kind, *inputs])).hexdigest()


def _folder() -> Path:
    return home_subfolder("results")
