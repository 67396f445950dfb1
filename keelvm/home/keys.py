"""The keys that a server's operator has given to others, in KEELVM_HOME/keys.

`NAME.json` has a key's limits and its SHA-256, and a link named by that digest leads to it. So a
server finds a key with one look at the disk, and needs no restart to see a change.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from keelvm_build.host import locks

from ..errors import SandboxError
from . import OWNER, owner_of, records, subfolder, without_owner

FORMAT = 1


class Key(Struct, kw_only=True, frozen=True):
    """An API key. What it makes is stored as KEY+NAME, which only it and the operator can name."""

    format: int = FORMAT
    name: str  # Empty for the operator's.
    digest: str = ""
    created: float = 0.0
    max_sandboxes: int | None = None  # These two are for all of its sandboxes that run.
    max_memory: int | None = None

    def stored(self, name: str) -> str:
        """The stored name for one that this key gives. Another's becomes one that cannot exist."""
        return name if self.sees(name) else f"{self.name}+{name}"

    def sees(self, stored: str) -> bool:
        return self.name in ("", owner_of(stored))

    def shown(self, stored: str) -> str:
        return without_owner(stored) if self.name else stored


OPERATOR = Key(name="")


def new_secret() -> str:
    """A key's secret, in the form that E2B's older SDKs insist on."""
    return f"e2b_{os.urandom(20).hex()}"


def add(name: str, max_sandboxes: int | None = None, max_memory: int | None = None) -> str:
    """Returns its secret, which is stored nowhere."""
    if not re.fullmatch(OWNER, name):
        raise SandboxError(f"a key's name is 1 to 31 of a-z 0-9 -, and not {name!r}")
    digest = _digest(secret := new_secret())
    with locks.locked(folder := subfolder("keys")):
        if _file(name).exists():
            raise SandboxError(f"there is a key named {name!r} already: remove it first")
        (folder / digest).symlink_to(_file(name).name)
        key = Key(
            name=name,
            digest=digest,
            created=time.time(),
            max_sandboxes=max_sandboxes,
            max_memory=max_memory,
        )
        records.save(_file(name), key, durable=True)
    return secret


def remove(name: str) -> None:
    """What it has made stays, for the operator and for a later key of that name."""
    with locks.locked(folder := subfolder("keys")):
        if not (key := named(name)):
            raise SandboxError(f"no key is named {name!r}")
        _file(name).unlink()
        with suppress(FileNotFoundError):
            (folder / key.digest).unlink()


def find(secret: str) -> Key | None:
    key = _load(subfolder("keys") / (digest := _digest(secret)))
    return key if key and key.digest == digest else None


def named(name: str) -> Key | None:
    return _load(_file(name)) if re.fullmatch(OWNER, name) else None


def every() -> list[Key]:
    return [key for path in sorted(subfolder("keys").glob("*.json")) if (key := _load(path))]


def _load(path: Path) -> Key | None:
    return records.load(path, Key, newest=FORMAT)


def _file(name: str) -> Path:
    return subfolder("keys") / f"{name}.json"


def _digest(secret: str) -> str:
    """A secret is 160 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
