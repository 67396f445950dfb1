"""Which file of the store was made from which inputs, so that it need not be made again.

Each note is a symlink into the store. It does not keep its file there.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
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
            keep(kind, inputs, digest := make())
    return digest


def find(kind: str, inputs: Sequence[object], *, is_use: bool = True) -> str | None:
    try:
        digest = _note(kind, inputs).readlink().name
    except FileNotFoundError:
        return None
    return digest if (store.use if is_use else store.has)(digest) else None


def keep(kind: str, inputs: Sequence[object], digest: str) -> None:
    draft = _folder() / f".draft-{os.urandom(8).hex()}"
    draft.symlink_to(f"../store/{digest}")
    draft.replace(_note(kind, inputs))


def making(kind: str, inputs: Sequence[object]) -> AbstractContextManager[None]:
    """Keeps others from making the same. A caller that needs several takes them in sorted order."""
    return locks.locked_byte(_folder() / ".lock", int(_note(kind, inputs).name[:15], 16))


def drop_dangling() -> None:
    for note in _folder().iterdir():
        if not note.exists():
            note.unlink(missing_ok=True)


def _note(kind: str, inputs: Sequence[object]) -> Path:
    return _folder() / hashlib.sha256(msgspec.json.encode([kind, *inputs])).hexdigest()


def _folder() -> Path:
    return home_subfolder("results")
