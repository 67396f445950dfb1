"""Our lines in the files of /etc. They are marked, so that those of the guest's users stay."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress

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
    own = [("localhost", "127.0.0.1"), ("localhost", "::1"), (socket.gethostname(), "127.0.1.1")]
    _set_lines("/etc/hosts", (f"{address}\t{name}" for name, address in hosts + own))


def set_hostname() -> None:
    _update("/etc/hostname", socket.gethostname().encode() + b"\n")


def set_resolvers(addresses: Iterable[str]) -> None:
    _set_lines("/etc/resolv.conf", (f"nameserver {address}" for address in addresses))


def trust(ca: bytes) -> None:
    """Put `ca` in place of the one before."""
    bundle = _bundle()
    ca, others = ca.strip(), _read(bundle)
    for ours in filter(None, (_read(_ANCHOR).strip(), ca)):
        others = others.replace(ours, b"")
    if ca or os.path.exists(_ANCHOR):
        _update(os.path.realpath(bundle), b"%s\n%s\n" % (others.rstrip(), ca))
        _update(_ANCHOR, ca + b"\n")


def trust_env() -> dict[bytes, bytes]:
    """The environment that makes programs use what `trust` writes."""
    bundle = _bundle().encode()
    return {**dict.fromkeys(_READERS, bundle), b"NODE_EXTRA_CA_CERTS": _ANCHOR.encode()}


def _bundle() -> str:
    return next(filter(os.path.exists, _BUNDLES), _BUNDLES[0])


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
        draft = path + ".keelvm"
        with suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            with open(draft, "xb") as file:
                file.write(content)
            os.replace(draft, path)
        except OSError:
            with suppress(OSError):  # It would keep the last of a full disk's room.
                os.unlink(draft)
            raise
