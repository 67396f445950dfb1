"""How a sandbox's files differ from its image's, without what keelvm itself has put there."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from vsock_rpc import AsyncGuest, internal
from vsock_rpc.internal import in_thread

Kind = Literal["added", "changed", "removed"]

_KINDS: dict[bytes, Kind] = {b"A": "added", b"C": "changed", b"D": "removed"}
_OURS = re.compile("/etc/(hostname|hosts|resolv.conf)")
_CA = "/etc/ssl/keelvm.pem"
# What has programs trust the gateway. These are left out only if the sandbox has one.
_TRUST = re.compile(
    r"""/etc/(environment|profile.d/keelvm-ca.sh|sudoers.d/keelvm-ca)
    | /etc/ssl/(cert.pem|keelvm.pem|keelvm/\d+.der|certs/(ca-certificates.crt|java/cacerts))
    | /etc/(ssl|pki/tls)/certs/(keelvm.pem|ca-bundle.crt|[0-9a-f]{8}\.\d)
    | /etc/pki/ca-trust/(extracted/.*|source/anchors/keelvm.crt)
    | /usr/local/share/ca-certificates/keelvm.crt
    | /etc/(opt/\w+|chromium)/policies/managed/keelvm.json | /etc/firefox/policies/policies.json
    | (/root|/home/[^/]+)/.pki/nssdb/(keelvm|cert9.db)
    """,
    re.VERBOSE,
)


class Change(Struct, frozen=True):
    """A path that differs from the image's, from `Sandbox.changes`."""

    kind: Kind
    path: str


async def of_guest(guest: AsyncGuest) -> list[Change]:
    """As `docker diff` lists them: a folder counts as changed if anything below it is."""
    lines, mounts = await internal.changes(guest), (await guest.info()).mounts
    mount_points = {os.fsdecode(mount.path) for mount in mounts} - {"/"}
    return await in_thread(lambda: _without_ours(lines, mount_points))


def _without_ours(lines: list[bytes], mount_points: set[str]) -> list[Change]:
    found = {os.fsdecode(line[1:]): _KINDS.get(line[:1], "changed") for line in lines}
    has_ca = _CA in found
    ours = {
        path
        for path, kind in found.items()
        if (kind != "removed" and (_OURS.fullmatch(path) or (has_ca and _TRUST.fullmatch(path))))
        or (kind == "added" and path in mount_points)
    }
    ours |= {
        above for path in ours for above in _folders_above(path) if found.get(above) == "added"
    }
    shown = {path: kind for path, kind in found.items() if path not in ours}
    for path in [*shown]:
        for above in _folders_above(path):
            if above in shown:
                break
            shown[above] = found.get(above, "changed")
    return [Change(shown[path], path) for path in sorted(shown, key=lambda path: path.split("/"))]


def _folders_above(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)).strip("/"):
        yield path
