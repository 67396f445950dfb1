"""Our errors, as the statuses and codes from which E2B's SDK picks its exceptions."""

import errno
import logging

import msgspec
from starlette.requests import ClientDisconnect

import vsock_rpc

from ....errors import BootError, NoSuchSandbox, NotRunning, SandboxError
from ...errors import ApiError

log = logging.getLogger("keelvm")

_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    416: "out_of_range",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
}
_BY_ERRNO = {errno.ENOENT: 404, errno.EEXIST: 409, errno.ENOSPC: 507, errno.EDQUOT: 507}
_BY_ERRNO |= dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], 403)
_BY_ERRNO |= dict.fromkeys([errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.ELOOP], 400)
_BY_ERRNO |= dict.fromkeys([errno.ENAMETOOLONG, errno.ENOTEMPTY], 400)
_BY_KIND: dict[type[Exception], int] = {
    vsock_rpc.UnknownUser: 401,
    vsock_rpc.NoSuchJob: 404,
    vsock_rpc.LimitExceeded: 429,
    vsock_rpc.InvalidArgument: 400,
    vsock_rpc.GuestError: 500,
    msgspec.DecodeError: 400,
    RecursionError: 400,
    ClientDisconnect: 400,
    NoSuchSandbox: 404,
    NotRunning: 404,
    BootError: 500,
    SandboxError: 400,
}


def code_of(error: ApiError) -> str:
    """An error's code in the Connect protocol."""
    return _CODES.get(error.status, "internal")


def unsupported(what: str) -> ApiError:
    return ApiError(501, f"{what} is not supported by keelvm")


def gone(sandbox: str) -> ApiError:
    """The error for a sandbox that is not running. The SDK matches on this wording."""
    return ApiError(502, "The sandbox was not found", sandboxId=sandbox)


def translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, vsock_rpc.GuestLost):
        # On any other error the SDK checks the sandbox's health, which can resume a paused one.
        return gone("")
    if isinstance(error, OSError):
        return ApiError(_BY_ERRNO.get(error.errno or 0, 500), str(error))
    for kind, status in _BY_KIND.items():
        if isinstance(error, kind):
            return ApiError(status, str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"internal error: {error!r}")
