"""Sandboxes in microVMs. Only the names in `__all__` are public."""

from .errors import AlreadyRunning, BootError, NoSuchSandbox, NotRunning, SandboxError
from .listing import SandboxInfo
from .sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AlreadyRunning",
    "AsyncSandbox",
    "BootError",
    "NoSuchSandbox",
    "NotRunning",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
]
