"""E2B's `network` option, as the gateway's rules."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from ...config import rules, rulesets
from ...config.rules import Rule
from ..errors import ApiError
from .http.errors import unsupported
from .http.web import Message

_Entries = Annotated[list[Annotated[str, Meta(max_length=300)]], Meta(max_length=rules.MAX_RULES)]
_Addresses = ipaddress.IPv4Network | ipaddress.IPv6Network


class Network(Message, omit_defaults=True):
    allow_out: _Entries | None = None
    deny_out: _Entries | None = None
    allow_public_traffic: bool | None = None  # By default, only for the operator's sandboxes.
    mask_request_host: str | None = None
    # Each of these is refused: to pass over a limit on the network would be worse.
    expose_localhost_ports: bool = True
    egress_proxy: Any = None
    https_ports: Any = None
    rules: Any = None

    def check(self) -> None:
        for name in ("egress_proxy", "https_ports", "rules"):
            if getattr(self, name):
                raise unsupported(f"The network option {name}")
        if not self.expose_localhost_ports:
            raise unsupported("Hiding the ports on a sandbox's loopback")
        if not re.fullmatch(r"([\w.:-]|\$\{PORT\}){0,300}", self.mask_request_host or "", re.ASCII):
            raise ApiError(400, "mask_request_host is a host's name, and may have :${PORT}")


def narrowed(widest: Sequence[Rule], network: Network, *, offline: bool) -> list[Rule] | None:
    """The part of the operator's rules that a client asks for. None if it asks for all."""
    denied = [_addresses(text) for text in network.deny_out or ()]
    if None in denied:
        raise ApiError(400, "deny_out takes addresses. To allow only some names, deny 0.0.0.0/0")
    allowed = {text: _addresses(text) for text in network.allow_out or ()}
    patterns = [rules.parse_pattern(text) for text, found in allowed.items() if not found]
    if any(map(_is_everything, allowed.values())):
        return None
    if offline or any(map(_is_everything, denied)):
        return rulesets.narrowed(widest, patterns)
    if not denied:
        return None
    is_inward = all(found and found.is_private for found in denied)
    if not widest or (is_inward and all(rule.is_public_only for rule in widest)):
        return list(widest)  # These reach none of them anyway.
    raise unsupported("The gateway goes by names, so denying some addresses but not all")


def _addresses(text: str) -> _Addresses | None:
    with suppress(ValueError):
        return ipaddress.ip_network(text.strip(), strict=False)
    return None


def _is_everything(addresses: _Addresses | None) -> bool:
    return addresses is not None and (addresses.version, addresses.prefixlen) == (4, 0)
