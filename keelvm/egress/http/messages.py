"""One request and its response, in a form that is the same for HTTP/1.1 and HTTP/2."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

Headers = list[tuple[bytes, bytes]]

GUEST = "the guest"  # As a `peer`.
CLOSED = "closed the connection"
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
_HOP_BY_HOP |= {b"host", b"http2-settings", b"proxy-authorization", b"te"}


class Request(NamedTuple):
    method: bytes
    target: bytes
    host: bytes
    headers: Headers
    has_body: bool
    websocket: bool = False


class Response(NamedTuple):
    status: int
    headers: Headers
    has_body: bool = True


class End(NamedTuple):
    trailers: Headers


Event = Request | Response | bytes | End


class Broken(Exception):
    """The peer has gone, or has broken the protocol."""

    def __init__(self, peer: str, problem: str = CLOSED) -> None:
        super().__init__(f"{peer} {problem}")
        self.peer = peer
        self.problem = problem


class Resendable(Broken):
    """The upstream has failed a request in a way that makes it safe to send again."""


class Refusal(Exception):
    """The gateway refuses a request, and responds with `status` itself."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Channel(Protocol):
    """One request and its response.

    Each direction carries a head, pieces of a body, and an `End`. `send` and `receive` raise
    `Broken` if the peer fails.
    """

    async def send(self, event: Event) -> None: ...

    async def receive(self) -> Event:
        """After the `End`, this blocks, and raises `Broken` if the peer drops the exchange."""

    def close(self) -> None:
        """If the exchange is not over, the peer learns that it has failed."""


def get(headers: Headers, wanted: bytes) -> bytes | None:
    return next((value for name, value in headers if name.lower() == wanted), None)


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Drop hop-by-hop headers, and a Content-Length that comes with a Transfer-Encoding."""
    pairs = list(headers)
    named = (get(pairs, b"connection") or b"").lower().replace(b",", b" ").split()
    dropped = _HOP_BY_HOP | set(named) - {b"content-length"}
    if get(pairs, b"transfer-encoding"):
        dropped.add(b"content-length")
    kept = [pair for pair in pairs if pair[0].lower() not in dropped and pair[0][:1] != b":"]
    return kept + [(b"te", b"trailers")] * (get(pairs, b"te") == b"trailers")  # gRPC wants it.
