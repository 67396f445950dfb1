"""Errors, and how they cross the wire."""

import os
from typing import ClassVar

from msgspec import Struct

from .text import printable, printable_lines


class GuestError(Exception):
    """A call failed for a reason that is not a system call's. Those raise `OSError`."""

    code: ClassVar[str] = "internal"

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # Much of a message is the guest's.


class ProtocolError(GuestError):
    """The other end broke the protocol."""


class GuestLost(GuestError):
    """The guest stopped answering. A call that was under way may or may not have run."""


class GuestRebooted(GuestLost):
    """Another boot answered, so the call was not repeated."""


class Unsupported(GuestError):
    """The guest lacks this method or feature."""

    code = "unsupported"


class InvalidArgument(GuestError, ValueError):
    """An argument is malformed or out of range."""

    code = "invalid"


class LimitExceeded(GuestError):
    """A stated limit was reached, and nothing was done."""

    code = "limit"


class UnknownUser(GuestError, LookupError):
    """The guest's /etc/passwd or /etc/group has no such name."""

    code = "unknown_user"


class NoSuchJob(GuestError, LookupError):
    """No job has this id, or it has left the history."""

    code = "no_such_job"


class Conflict(GuestError):
    """The call contradicts an earlier one, or cannot safely be resumed."""

    code = "conflict"


_BY_CODE = {
    kind.code: kind
    for kind in (Unsupported, InvalidArgument, LimitExceeded, UnknownUser, NoSuchJob, Conflict)
}


class Failure(Struct, omit_defaults=True):
    code: str
    message: str
    errno: int = 0
    operation: str = ""
    path: bytes | None = None
    path2: bytes | None = None


def os_error(
    errno: int, operation: str, path: bytes | str | None = None, message: str | None = None
) -> OSError:
    """The `OSError` subclass for `errno`, with the failed step in its `operation` attribute."""
    error = OSError(errno, message or os.strerror(errno), path)
    error.__dict__["operation"] = operation
    return error


def to_failure(error: OSError | GuestError, operation: str) -> Failure:
    """`operation` stands in when the error names no step of its own."""
    if isinstance(error, GuestError):
        return Failure(error.code, str(error).encode(errors="backslashreplace").decode())
    return Failure(
        "os",
        error.strerror or str(error),
        error.errno or 0,
        getattr(error, "operation", operation),
        _path_bytes(error.filename),
        _path_bytes(error.filename2),
    )


def from_failure(failure: Failure) -> OSError | GuestError:
    if failure.code != "os":
        return _BY_CODE.get(failure.code, GuestError)(failure.message)
    path = None if failure.path is None else os.fsdecode(failure.path)
    error = os_error(failure.errno, failure.operation, path, printable(failure.message) or "failed")
    if failure.path2 is not None:
        error.filename2 = os.fsdecode(failure.path2)
    return error


def _path_bytes(path: object) -> bytes | None:
    return os.fsencode(path) if isinstance(path, str | bytes) else None
