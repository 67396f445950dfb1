"""Sandboxes in microVMs. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vsock_rpc import __version__  # noqa: F401

    from .agents.records import Attempt
    from .agents.run import run_agent
    from .blocking import Sandbox
    from .changes import Change
    from .config.generated import VmOptions
    from .dockerfile.building import build_image
    from .egress.approvals import EgressRequest
    from .egress.log import EgressRecord
    from .errors import (
        AlreadyRunning,
        BootError,
        CannotRestore,
        DesktopError,
        NoSuchSandbox,
        NoSuchSnapshot,
        NotRunning,
        RepoError,
        SandboxError,
    )
    from .history import HistoryRecord
    from .home.listing import SandboxInfo, SnapshotInfo
    from .pool import AsyncPool, Pool
    from .sandbox import AsyncSandbox
else:
    _MODULES = {"Sandbox": ".blocking", "Pool": ".pool", "AsyncPool": ".pool"}
    _MODULES |= {"build_image": ".dockerfile.building", "EgressRequest": ".egress.approvals"}
    _MODULES |= {"run_agent": ".agents.run", "Attempt": ".agents.records"}

    def __getattr__(name):
        if name == "__version__":
            return import_module("vsock_rpc").__version__
        # Each start waits for a supervisor's imports, and each pytest run for our plugin's.
        if name in __all__:
            if error := getattr(import_module(".errors", __name__), name, None):
                return error
            return getattr(import_module(_MODULES.get(name, ".sandbox"), __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, "__version__"})


__all__ = [
    "AlreadyRunning",
    "AsyncPool",
    "AsyncSandbox",
    "Attempt",
    "BootError",
    "CannotRestore",
    "Change",
    "DesktopError",
    "EgressRecord",
    "EgressRequest",
    "HistoryRecord",
    "NoSuchSandbox",
    "NoSuchSnapshot",
    "NotRunning",
    "Pool",
    "RepoError",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SnapshotInfo",
    "VmOptions",
    "build_image",
    "run_agent",
]
