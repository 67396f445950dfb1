"""The messages of keelvm's own HTTP API. docs/reference.md has its routes."""

import errno
import re
from typing import Annotated, Any

from msgspec import Meta, Struct

import vsock_rpc

from ... import errors
from ...config.policy import Policy
from ...home import OWNER
from ...home.records import Lease
from ...supervisor.client import NoAnswer
from ..verbs import Names, Rules

PREFIX = "/keelvm/v1"
# To the server, it is a named one with a lease.
THROWAWAY = re.compile(rf"(?:{OWNER}\+)?tmp-[0-9a-f]{{12}}")
# Its owner may only be asleep.
LEASE = Lease(seconds=30, pauses=True, wakes=True, kept=6 * 3600)

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Options(Struct, kw_only=True, omit_defaults=True):
    plain: dict[str, Any] = {}  # As `Sandbox.start` takes them.
    files: dict[str, list[Digest]] = {}  # The options that name files, which have been uploaded.
    image_name: Annotated[str, Meta(max_length=255)] = ""  # Of one of those, for listings.
    allow: Rules | None = None
    secrets: list[str] | None = None  # Each is NAME@HOST.


class Call(Struct, kw_only=True, omit_defaults=True):
    """The body of a POST on a sandbox. A verb of `Handle` has its arguments beside these."""

    identity: str | None = None
    run: int | None = None
    secrets: dict[str, str] = {}
    options: Options | None = None
    exist_ok: bool = False
    on_hold: bool = False
    stopped_ok: bool = False
    name: str | None = None  # The sandbox's new one.
    names: Names = []  # Of a fork's copies, or of the labels that an update removes.
    lease: Lease | None = None  # These two only a node takes, from the server in front of it.
    policy: Policy | None = None


class Sandbox(Struct, kw_only=True):
    """What it takes to make further calls on one."""

    name: str
    identity: str | None
    run: int | None = None
    has_docker: bool = False


class Failure(Struct):
    kind: str
    message: str
    errno: int | None = None


class Leases(Struct):
    names: Annotated[list[str], Meta(max_length=100_000)]


# Each with its status. A class comes before those that it derives from.
_KINDS: dict[type[Exception], int] = {
    errors.SandboxRemoved: 410,
    errors.NoSuchSandbox: 404,
    errors.NoSuchSnapshot: 404,
    errors.AlreadyRunning: 409,
    errors.NotRunning: 409,
    errors.CannotRestore: 409,
    errors.BootError: 500,
    errors.HostLost: 504,
    NoAnswer: 409,
    errors.NotOffered: 400,
    errors.SandboxError: 400,
    vsock_rpc.GuestLost: 504,
    vsock_rpc.GuestError: 500,
    TypeError: 400,
    OSError: 500,
}


def to_failure(error: Exception) -> tuple[int, Failure] | None:
    """An error's status and body. None for an error that no caller expects."""
    for kind, status in _KINDS.items():
        if isinstance(error, kind):
            text = (error.strerror if isinstance(error, OSError) else None) or str(error)
            message = text.encode(errors="backslashreplace").decode()
            return status, Failure(kind.__name__, message, getattr(error, "errno", None))
    return None


def from_failure(failure: Failure) -> Exception:
    if failure.kind == OSError.__name__:
        return OSError(failure.errno or errno.EIO, f"on the server: {failure.message}")
    found = (kind for kind in _KINDS if kind.__name__ == failure.kind)
    return next(found, errors.SandboxError)(failure.message)
