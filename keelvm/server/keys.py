"""The API key, and the tokens and signatures that stand in for it."""

import hashlib
import hmac
import os
from pathlib import Path

from starlette.datastructures import Headers

from keelvm_build.host.files import atomic_write

from .errors import ApiError


def load(path: Path) -> str:
    """Made on first use, in the form that older SDKs of E2B's insist on."""
    if not path.exists() or not path.read_text().strip():
        with atomic_write(path) as draft:
            draft.touch(0o600)
            draft.write_text(f"e2b_{os.urandom(20).hex()}\n")
    return path.read_text().strip()


def check(headers: Headers, key: str) -> None:
    given = headers.get("x-api-key") or headers.get("authorization", "")
    if not equal(given.removeprefix("Bearer "), key):
        raise ApiError(401, "The API key is wrong: `keelvm serve` prints it")


def sign(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), hashlib.sha256).hexdigest()


def equal(given: str, known: str) -> bool:
    """In constant time."""
    return hmac.compare_digest(given.encode(), known.encode())
