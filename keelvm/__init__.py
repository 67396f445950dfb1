"""Sandboxes in microVMs. Only the names in `__all__` are public."""

from .errors import (
    AlreadyRunning,
    BootError,
    CannotRestore,
    NoSuchSandbox,
    NoSuchSnapshot,
    NotRunning,
    SandboxError,
)
from .listing import SandboxInfo, SnapshotInfo
from .sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AlreadyRunning",
    "AsyncSandbox",
    "BootError",
    "CannotRestore",
    "NoSuchSandbox",
    "NoSuchSnapshot",
    "NotRunning",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SnapshotInfo",
]
