"""The client for keelvm's guest RPC. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from .wire.errors import (
    Conflict,
    GuestError,
    GuestLost,
    GuestRebooted,
    InvalidArgument,
    LimitExceeded,
    NoSuchJob,
    ProtocolError,
    UnknownUser,
    Unsupported,
)
from .wire.harnesses import ServiceInfo
from .wire.jobs import JobInfo
from .wire.system import Info

if TYPE_CHECKING:
    from .client.blocking.classes import Files, Guest, Job, connect
    from .client.files.calls import AsyncFiles
    from .client.files.listings import FileEvent, FileInfo
    from .client.guest import AsyncGuest, connect_async
    from .client.jobs.handle import AsyncJob
    from .client.jobs.results import Chunk, CommandFailed, Result, ServiceFailed
else:

    def __getattr__(name):
        # The guest imports `vsock_rpc.wire`, and must not get the client with it.
        if name in __all__:
            for module in ("blocking.classes", "files.calls", "jobs.results"):
                if value := getattr(import_module(f".client.{module}", __name__), name, None):
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AsyncFiles",
    "AsyncGuest",
    "AsyncJob",
    "Chunk",
    "CommandFailed",
    "Conflict",
    "FileEvent",
    "FileInfo",
    "Files",
    "Guest",
    "GuestError",
    "GuestLost",
    "GuestRebooted",
    "Info",
    "InvalidArgument",
    "Job",
    "JobInfo",
    "LimitExceeded",
    "NoSuchJob",
    "ProtocolError",
    "Result",
    "ServiceFailed",
    "ServiceInfo",
    "UnknownUser",
    "Unsupported",
    "connect",
    "connect_async",
]
