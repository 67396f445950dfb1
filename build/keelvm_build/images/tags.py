"""Which image a registry's tag stands for, and when to ask the registry again.

A tag's note has the digest of the manifest that was last pulled for it. The note's time is that of
the last question to the registry, whether or not it was answered.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from .. import architectures, cache, results
from ..architectures import Arch
from ..host import locks
from ..host.files import DRAFT, atomic_write, home_folder, home_subfolder
from ..host.tools import BuildError

Pull = Literal["always", "missing", "never"]

_FRESH = 3600.0


class Tag(Struct):
    reference: str
    is_public: bool
    digest: str = ""


def follow(
    reference: str,
    arch: Arch,
    pull: Pull | None,
    find: Callable[[str], str | None],
    fetch: Callable[[], tuple[str, str]],
    *,
    is_public: bool,
) -> str:
    """The digest in the store of the tag's image.

    `find` looks for that by the manifest's digest. `fetch` asks the registry, and returns both.
    """
    note = _note(tag := Tag(reference.removeprefix("docker://"), is_public), arch)

    def last() -> str | None:
        return find(noted.digest) if (noted := _read(note)) else None

    def is_current() -> bool:
        return pull != "always" if pull else 0 <= time.time() - note.stat().st_mtime < _FRESH

    if (known := last()) and is_current():
        return known
    if pull == "never":
        raise never_pulled(reference)
    with results.making("tag", [note.name]):  # Of many starts at once, one asks.
        if (known := last()) and is_current():
            return known
        try:
            tag.digest, fetched = fetch()
        except BuildError as error:
            if not known or pull == "always":
                raise
            cache.log.warning("taking %s as last seen, for another hour: %s", tag.reference, error)
            note.touch()
            return known
        with atomic_write(note) as draft:
            draft.write_bytes(msgspec.json.encode(tag))
        return fetched


def never_pulled(reference: str) -> BuildError:
    shown = reference.removeprefix("docker://")
    return BuildError(f"{shown} is not in the cache, and pull is set to never")


def known(arch: Arch) -> list[Tag]:
    return [tag for tag in map(_read, _notes(arch).glob("[!.]*")) if tag]


def forget(tag: Tag, arch: Arch) -> None:
    _note(tag, arch).unlink(missing_ok=True)


def drop_drafts() -> None:
    """Remove those whose writers were killed."""
    for arch in architectures.ALL:
        if (folder := home_folder() / arch.entry("tags")).exists():
            locks.drop_unheld(folder, DRAFT)


def _read(note: Path) -> Tag | None:
    with suppress(FileNotFoundError, ValueError):
        return msgspec.json.decode(note.read_bytes(), type=Tag)
    return None


def _note(tag: Tag, arch: Arch) -> Path:
    key = b"public " * tag.is_public + tag.reference.encode()
    return _notes(arch) / hashlib.sha256(key).hexdigest()


def _notes(arch: Arch) -> Path:
    """Each architecture has its own, since a tag may move between their pulls."""
    return home_subfolder(arch.entry("tags"))
