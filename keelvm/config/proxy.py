"""The host's own proxy, as $HTTPS_PROXY and $NO_PROXY give it."""

import base64
import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from ..errors import SandboxError

_ALWAYS_DIRECT = ["localhost", "127.0.0.0/8", "::1"]  # The proxy would reach its own loopback.
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    authorization: bytes | None = field(default=None, repr=False)
    exceptions: tuple[str, ...] = ()

    def is_for(self, host: str, port: int) -> bool:
        """Whether a connection to this name or address goes through the proxy."""
        entries = *_ALWAYS_DIRECT, *self.exceptions
        return not any(_covers(entry, host.lower(), port) for entry in entries)


def from_environment() -> Proxy | None:
    """None if no proxy is set. An error never quotes the URL, which may hold a password."""
    if not (text := _variable("https_proxy")):
        return None
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host, port = url.hostname, url.port or 80
        if not host or url.path.strip("/") or url.query or url.fragment:
            raise ValueError
    except ValueError:
        raise SandboxError(
            "$HTTPS_PROXY is not a URL such as http://USER:PASSWORD@proxy.example.com:3128. "
            "In a password, write /, ? and # as %2F, %3F and %23"
        ) from None
    if url.scheme != "http":
        raise SandboxError("$HTTPS_PROXY must start with http://: the gateway knows no other proxy")
    authorization = None
    if url.username is not None:
        pair = unquote_to_bytes(os.fsencode(f"{url.username}:{url.password or ''}"))
        authorization = b"Basic " + base64.b64encode(pair)
    exceptions = _variable("no_proxy").lower().replace(",", " ").split()
    return Proxy(host, port, authorization, tuple(exceptions))


def _variable(name: str) -> str:
    """Read a proxy's variable. As in curl and Python, the lower-case one wins."""
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _covers(entry: str, host: str, port: int) -> bool:
    """urllib's own test knows neither networks nor `*.example.com`."""
    if found := _WITH_PORT.fullmatch(entry):
        return int(found[2]) == port and _covers(found[1], host, port)
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or f".{host}".endswith("." + entry.removeprefix("*").strip("."))
