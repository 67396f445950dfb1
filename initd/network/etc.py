"""Our lines in the files of /etc. They are marked, so that those of the guest's users stay."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from .. import console
from ..linux.fds import read_file

_OURS = b" # keelvm"
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_ANCHOR = "/usr/local/share/ca-certificates/keelvm.crt"  # For when the bundle is made anew.
# Each of these programs would otherwise use a bundle of its own.
_READERS = (b"SSL_CERT_FILE", b"CURL_CA_BUNDLE", b"GIT_SSL_CAINFO", b"REQUESTS_CA_BUNDLE")


def set_hosts(hosts: list[tuple[str, str]]) -> None:
    hostname = socket.gethostname()
    own = [("localhost", "127.0.0.1"), ("localhost", "::1"), (hostname, "127.0.1.1")]
    try:
        _set_lines("/etc/hosts", (f"{address}\t{name}" for name, address in hosts + own))
        _update("/etc/hostname", hostname.encode() + b"\n")
    except OSError as error:
        if hosts:
            raise
        # A full disk must not lock its user out of the sandbox.
        console.log(f"the hostname is not in /etc: {error}")


def set_resolvers(addresses: Iterable[str]) -> None:
    try:
        _set_lines("/etc/resolv.conf", (f"nameserver {address}" for address in addresses))
    except OSError as error:
        console.log(f"the resolvers are not in /etc: {error}")


def trust(ca: bytes) -> dict[bytes, bytes]:
    """Put `ca` in place of the one before. Returns the environment that makes programs use it."""
    bundle = next(filter(os.path.exists, _BUNDLES), _BUNDLES[0])
    ca, others = ca.strip(), _read(bundle)
    for ours in filter(None, (_read(_ANCHOR).strip(), ca)):
        others = others.replace(ours, b"")
    if ca or os.path.exists(_ANCHOR):
        _update(os.path.realpath(bundle), b"%s\n%s\n" % (others.rstrip(), ca))
        _update(_ANCHOR, ca + b"\n")
    if not ca:
        return {}
    return {**dict.fromkeys(_READERS, bundle.encode()), b"NODE_EXTRA_CA_CERTS": _ANCHOR.encode()}


def _set_lines(path: str, lines: Iterable[str]) -> None:
    ours, old = [line.encode() + _OURS for line in lines], _read(path).splitlines()
    if (new := ours + [line for line in old if not line.endswith(_OURS)]) != old:
        _update(path, b"".join(line + b"\n" for line in new))


def _read(path: str) -> bytes:
    with suppress(OSError):
        return read_file(path)
    return b""


def _update(path: str, content: bytes) -> None:
    if _read(path) != content:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(path + ".keelvm")
        with open(path + ".keelvm", "xb") as file:
            file.write(content)
        os.replace(path + ".keelvm", path)
