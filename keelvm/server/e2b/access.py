"""Finding the sandbox that a request is for, and checking the request's credentials."""

import base64
import binascii
import hashlib
import hmac
import time
from typing import NamedTuple

from starlette.requests import Request

from .fleet import Fleet
from .http import web
from .http.errors import ApiError, gone, unsupported
from .session import Session

_ENVD_PORT = "49983"


class Caller(NamedTuple):
    session: Session
    user: str | None


def check_port(request: Request) -> None:
    if request.headers.get("e2b-sandbox-port", _ENVD_PORT) != _ENVD_PORT:
        raise unsupported("Reaching a sandbox's own ports")


def check_key(request: Request, key: str) -> None:
    given = request.headers.get("x-api-key") or request.headers.get("authorization", "")
    if not _equal_in_constant_time(given.removeprefix("Bearer "), key):
        raise ApiError(401, "The API key is wrong: `keelvm serve` prints it")


async def authorize(request: Request, fleet: Fleet, operation: str | None = None) -> Caller:
    """Check the request's token, and resume its sandbox if that is set to resume on a call.

    With an `operation` ("read" or "write"), a signed URL is accepted in place of the token.
    """
    check_port(request)
    if operation and "signature" in request.query_params:
        session = _session_by_signature(request, fleet, operation)
    else:
        sandbox = request.headers.get("e2b-sandbox-id", "")
        if not (found := fleet.sessions.get(sandbox)):
            raise gone(sandbox) if sandbox else ApiError(401, "The request names no sandbox")
        if not _equal_in_constant_time(
            request.headers.get("x-access-token", ""), (session := found).lease.token
        ):
            raise ApiError(401, "The token is not this sandbox's")
    if session.is_listed and session.lease.auto_resume and not session.is_running:
        await fleet.connect(session, session.lease.timeout)
    if not (session.is_listed and session.is_running):
        raise gone(session.lease.id)
    named = request.query_params.get("username") if operation else _basic_user(request)
    return Caller(session, named or session.lease.user)


def _session_by_signature(request: Request, fleet: Fleet, operation: str) -> Session:
    """A signed URL does not name its sandbox, so try the token of each."""
    query = request.query_params
    expiry = query.getlist("signature_expiration")[:1]
    if expiry and web.number(expiry[0], "signature_expiration", 0) < time.time():
        raise ApiError(401, "The signature has expired")
    # The parts are joined by colons, so a colon in the user name would be ambiguous.
    if ":" not in (user := query.get("username", "")):
        for session in fleet.sessions.values():
            parts = [query.get("path", ""), operation, user, session.lease.token, *expiry]
            digest = base64.b64encode(hashlib.sha256(":".join(parts).encode()).digest())
            if _equal_in_constant_time(query["signature"], "v1_" + digest.decode().rstrip("=")):
                return session
    raise ApiError(401, "The signature is that of no sandbox")


def _basic_user(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(token).decode().partition(":")[0] if scheme == "Basic" else ""
    except (binascii.Error, ValueError):
        raise ApiError(400, "The Authorization header is garbled") from None


def _equal_in_constant_time(given: str, known: str) -> bool:
    return hmac.compare_digest(given.encode(), known.encode())
