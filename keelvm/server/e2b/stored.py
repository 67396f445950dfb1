"""What the server keeps in KEELVM_HOME/e2b, so that it can be restarted."""

import os
from pathlib import Path

from msgspec import Struct

from keelvm_build.host.files import atomic_write

from ...home import check_name, subfolder

FORMAT = 1


class Lease(Struct, kw_only=True):
    """`sandbox-ID.json`."""

    format: int = FORMAT
    id: str
    template: str
    token: str
    metadata: dict[str, str] = {}
    env: dict[str, str] = {}
    user: str | None = None  # The default one.
    started: float
    timeout: int
    ends: float
    paused: bool = False  # Then it does not expire.
    auto_pause: bool = False
    auto_resume: bool = False
    offline: bool = False
    request: str | None = None  # The key by which a repeated create is known.

    @property
    def name(self) -> str:
        return f"e2b-{self.id}"


class Template(Struct, kw_only=True):
    """`snapshot-NAME.json`, for a snapshot that was made through the API."""

    format: int = FORMAT
    env: dict[str, str] = {}
    cold: bool = False


def lease_file(sandbox: str) -> Path:
    return subfolder("e2b") / f"sandbox-{check_name(sandbox)}.json"


def template_file(snapshot: str) -> Path:
    return subfolder("e2b") / f"snapshot-{check_name(snapshot)}.json"


def lease_files() -> list[Path]:
    return sorted(subfolder("e2b").glob("sandbox-*.json"))


def api_key() -> str:
    """Made on first use, in the form that older SDKs insist on."""
    path = subfolder("e2b") / "key"
    if not path.exists() or not path.read_text().strip():
        with atomic_write(path) as draft:
            draft.touch(0o600)
            draft.write_text(f"e2b_{os.urandom(20).hex()}\n")
    return path.read_text().strip()
