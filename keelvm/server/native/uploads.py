"""Which of the store's files each key has uploaded. It may use no other, nor learn of one."""

from collections.abc import Iterable
from pathlib import Path

from keelvm_build import store

from ...home import subfolder
from ...home.keys import Key

_KEPT = 600  # Seconds.


def has(key: Key, digest: str) -> bool:
    """Whether the key has uploaded a file and its layers. They are then kept for its start."""
    is_own = not key.name or all(_note(key, d).exists() for d in (digest, *store.layers(digest)))
    return is_own and store.use(digest, ahead=_KEPT)


def add(key: Key, file: Path, digest: str) -> None:
    store.use(store.adopt(file, digest), ahead=_KEPT)
    credit(key, [digest])


def credit(key: Key, digests: Iterable[str]) -> None:
    """The key has shown that it has these files."""
    for digest in digests if key.name else ():
        _note(key, digest).touch()


def _note(key: Key, digest: str) -> Path:
    return subfolder("uploads") / key.stored(digest)
