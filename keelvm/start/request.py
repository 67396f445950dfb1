"""What a caller asks of one start."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..config.generated import VmOptions
from ..config.policy import Policy
from ..home.folders import Folder
from ..home.records import Lease
from ..supervisor.protocol import Purpose


class Request(NamedTuple):
    options: VmOptions
    snapshot: Path | None = None  # The saved machine that a new sandbox is to be a copy of.
    exist_ok: bool = False  # If the sandbox exists, start it as it is and ignore `snapshot`.
    resume_only: bool = False  # Raise `NotRunning` if the sandbox is not paused.
    purpose: Purpose = "use"
    visitor: str | None = None  # The id of a visit.
    secrets: Mapping[str, str] = {}  # Values that the caller holds. The rest are in `os.environ`.
    on_hold: bool = False  # Its time limits and its ports wait for `handover`.
    lease: Lease | None = None  # For a new sandbox.
    policy: Policy | None = None  # If a server's client asks.
    replaces: Folder | None = None  # The sandbox whose name, settings and logs it gets.
