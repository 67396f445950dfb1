"""Named images. Each name is a symlink to a file in the store."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from keelvm_build.host.files import sync

from ..errors import SandboxError
from . import subfolder

_NAME = re.compile(
    r"(?:[a-z0-9][a-z0-9.-]*(?::[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(?::\w[\w.-]*)?", re.ASCII
)
_MAX_LENGTH = 200  # As a file's name.


def check_name(name: str) -> str:
    """Returns it without `:latest`, which is the same as no tag."""
    # Here, to keep the builder out of a mere join.
    from keelvm_build.images import bases, references

    name = name.removesuffix(":latest")
    if name in bases.BY_NAME:
        raise SandboxError(f"{name} is the name of a built-in image")
    if not _is_name(name) or references.LIKE_A_FILE.search(name):
        raise SandboxError(
            f"an image's name is NAME[:TAG] in lower case, and does not end as a file's: {name!r}"
        )
    return name


def add(name: str, digest: str) -> None:
    """An image that has the name loses it. The caller is within `store.using`."""
    draft = subfolder("images") / f".draft-{os.urandom(8).hex()}"
    draft.symlink_to(f"../store/{digest}")
    draft.replace(_link(check_name(name)))
    sync(draft.parent)


def find(name: str) -> str | None:
    """The digest of the image of that name."""
    if not _is_name(name) or not _link(name).is_symlink():
        return None
    return _link(name).readlink().name


def every() -> dict[str, Path]:
    """Each link by its name. Its own time is when the name was given."""
    return {unquote(link.name): link for link in sorted(subfolder("images").glob("[!.]*"))}


def digests() -> set[str]:
    """The digests of all images that have a name."""
    found = set()
    for link in every().values():
        with suppress(FileNotFoundError):
            found.add(link.readlink().name)
    return found


def remove(name: str) -> None:
    _link(name).unlink()


def _is_name(name: str) -> bool:
    return len(quote(name, safe="")) <= _MAX_LENGTH and bool(_NAME.fullmatch(name))


def _link(name: str) -> Path:
    return subfolder("images") / quote(name.removesuffix(":latest"), safe="")
