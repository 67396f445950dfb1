"""The `net` option: none, nat, or tap:NAME[,address=CIDR][,gateway=IP][,dns=IP]."""

import re
from ipaddress import IPv4Address, IPv4Interface
from typing import NamedTuple

from ..errors import SandboxError

NONE = "none"
NAT = "nat"

_TAP = re.compile(r"tap:([A-Za-z0-9_][A-Za-z0-9_.-]{0,14})")
_KEYS = ("address", "gateway", "dns")


class Nic(NamedTuple):
    device: str  # "nat", or "tap:NAME".
    address: str
    gateway: str
    dns: str

    @property
    def arguments(self) -> list[str]:
        return [f"keelvm.{key}={getattr(self, key)}" for key in _KEYS]


def parse(text: str) -> Nic | None:
    if text == NONE:
        return None
    if text == NAT:
        return Nic(NAT, "10.0.2.15/24", "10.0.2.2", "10.0.2.3")  # QEMU's.
    device, *rest = (part.strip() for part in text.split(","))
    given = {key: value for key, _, value in (part.partition("=") for part in rest)}
    if not _TAP.fullmatch(device) or given.keys() - _KEYS:
        form = "tap:NAME[,address=CIDR][,gateway=IP][,dns=IP]"
        raise SandboxError(f"net must be {NONE}, {NAT} or {form}, not {text!r}")
    try:
        own = IPv4Interface(given.get("address", "172.16.0.2/30"))
        if own.network.prefixlen == 32:
            raise ValueError(f"write the address with its network's size, as in {own.ip}/24")
        gateway = IPv4Address(given.get("gateway") or next(iter(own.network.hosts())))
        if gateway == own.ip or gateway not in own.network:
            raise ValueError(f"the gateway, {gateway}, must be another address in {own.network}")
        return Nic(device, str(own), str(gateway), str(IPv4Address(given.get("dns", gateway))))
    except ValueError as error:
        raise SandboxError(f"net {text!r}: {error}") from None
