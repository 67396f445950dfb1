"""What the server keeps in KEELVM_HOME/e2b, so that it can be restarted."""

from pathlib import Path

from msgspec import Struct

from ...home import check_name, subfolder
from .. import leases
from .network import Network

FORMAT = 1


class StartCommand(Struct, kw_only=True):
    """What a template runs in each sandbox before that is handed out."""

    command: str | None
    ready: str


class Defaults(Struct, kw_only=True):
    """What a template's build has settled for its sandboxes."""

    user: str = "user"
    has_workdir: bool = False  # Then it is the image's. Otherwise commands start at home.
    start: StartCommand | None = None


class Lease(leases.Lease, kw_only=True):
    """`sandbox-ID.json`."""

    format: int = FORMAT
    template: str
    metadata: dict[str, str] = {}
    env: dict[str, str] = {}
    user: str | None = None  # The default one.
    built: Defaults | None = None  # If it comes from a template that was built.
    auto_pause: bool = False
    keeps_memory: bool = True  # In that pause.
    auto_resume: bool = False
    offline: bool = False
    network: Network | None = None
    traffic_token: str | None = None  # If its ports are private.

    @property
    def name(self) -> str:
        return f"e2b-{self.id}"


class Snapshot(Struct, kw_only=True):
    """`snapshot-NAME.json`, for a snapshot that was made through the API."""

    format: int = FORMAT
    env: dict[str, str] = {}
    cold: bool = False
    built: Defaults | None = None


def lease_file(sandbox: str) -> Path:
    return subfolder("e2b") / f"sandbox-{check_name(sandbox)}.json"


def snapshot_file(snapshot: str) -> Path:
    return subfolder("e2b") / f"snapshot-{check_name(snapshot)}.json"


def lease_files() -> list[Path]:
    return sorted(subfolder("e2b").glob("sandbox-*.json"))
