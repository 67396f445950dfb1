"""Which names and addresses may become the hostname or go into /etc/hosts."""

import ipaddress
import re
from collections.abc import Mapping

from vsock_rpc.wire.errors import InvalidArgument

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def check(hostname: str | None, hosts: Mapping[str, str]) -> None:
    if hostname is not None and not (_NAME.fullmatch(hostname) and len(hostname) <= 64):
        raise InvalidArgument(f"a hostname is 1 to 64 of A-Z a-z 0-9 _ . -, not {hostname!r}")
    for name, address in hosts.items():
        if not _NAME.fullmatch(name):
            raise InvalidArgument(f"{name!r} is not a host's name")
        if "%" in str(ipaddress.ip_address(address)):
            raise InvalidArgument(f"{address!r} has a scope, which /etc/hosts cannot hold")
