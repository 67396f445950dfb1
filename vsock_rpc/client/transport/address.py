"""The forms of address."""

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...wire.base import PORT
from ...wire.errors import InvalidArgument

_MAX_SOCKET_PATH = 107
_URL = re.compile(
    r"//(?:([!-?A-~]+)@)?(\[[0-9a-fA-F:]+\]|[\w.-]+)(?::(\d{1,5}))?(/[!-~]*)?", re.ASCII
)


class Server(NamedTuple):
    """A `keelvm serve`, and what it takes to call it."""

    is_tls: bool
    host: str
    port: int
    key: str
    ca: str | None = None  # PEM, in place of the usual roots.

    def __str__(self) -> str:
        return f"{'https' if self.is_tls else 'http'}://{self.authority}"

    def __repr__(self) -> str:
        return str(self)  # Without the key.

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, url: str) -> tuple["Server", str]:
        """With the URL's path. The key is the URL's user name, or else $KEELVM_API_KEY."""
        scheme, _, rest = url.strip().partition(":")
        found = _URL.fullmatch(rest) if scheme in ("http", "https") else None
        if (
            not found
            or not 0 < (port := int(found[3] or {"http": 80, "https": 443}[scheme])) <= 0xFFFF
        ):
            raise InvalidArgument("a host is a URL such as https://node1.example.com:8024")
        host, key = found[2].strip("[]"), found[1] or os.environ.get("KEELVM_API_KEY", "").strip()
        if scheme == "http" and not _is_loopback(host):
            raise InvalidArgument(f"{host} is not on loopback, so it takes https://")
        if not re.fullmatch(r"[!-~]+", key):
            raise InvalidArgument(f"set KEELVM_API_KEY to the key that {host} has printed")
        ca = None
        if scheme == "https" and (file := os.environ.get("KEELVM_CA")):
            with open(file, encoding="utf-8-sig", errors="replace") as pem:
                ca = pem.read(1 << 20)
        return cls(scheme == "https", host, port, key, ca), found[4] or ""


class Address(NamedTuple):
    scheme: str
    target: str
    server: Server | None = None  # It passes the wire on, and `target` is a path there.

    def __str__(self) -> str:
        return f"{self.server}{self.target}" if self.server else f"{self.scheme}:{self.target}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        scheme, _, target = text.partition(":")
        if scheme in ("firecracker", "unix") and target and "\0" not in target:
            return cls(scheme, os.path.join(os.getcwd(), target))
        if scheme in ("http", "https"):
            server, path = Server.parse(text)
            return cls("firecracker", path or "/", server)
        if scheme == "vsock" and target.isascii() and target.isdigit():
            if 3 <= int(target) < 0xFFFFFFFF:  # The others name the host or a wildcard.
                return cls(scheme, target)
            raise InvalidArgument(f"{target} is not a guest's CID: those start at 3")
        raise InvalidArgument(
            f"an address is firecracker:PATH, vsock:CID, unix:PATH or a URL: {text!r}"
        )

    @contextmanager
    def endpoint(self) -> Iterator[str | tuple[int, int]]:
        """What to pass to `socket.connect`."""
        if self.scheme == "vsock":
            yield int(self.target), PORT
        elif len(os.fsencode(self.target)) <= _MAX_SOCKET_PATH:
            yield self.target
        else:
            fd = os.open(self.target, os.O_PATH)
            try:
                yield f"/proc/self/fd/{fd}"
            finally:
                os.close(fd)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
