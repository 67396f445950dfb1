"""The `ports` option: [ADDRESS:][HOST:]GUEST, as in `docker run -p`."""

import ipaddress
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import NotOffered, SandboxError

MAX_PORTS = 256

_LOOPBACK = "127.0.0.1"
_FORM = re.compile(r"(?:(?:(\[[^]]+\]|[^:]+):)?([0-9]{0,5}):)?([0-9]{1,5})(?:/tcp)?")


class Port(NamedTuple):
    address: str
    host: int  # 0 is any that is free.
    guest: int

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.host}:{self.guest}"


def parse(text: str | int) -> Port:
    if not (found := _FORM.fullmatch(str(text).strip())):
        raise SandboxError(f"a TCP port is published as [ADDRESS:]HOST:GUEST or GUEST: {text!r}")
    address = (found[1] or _LOOPBACK).strip("[]").replace("localhost", _LOOPBACK)
    try:
        port = Port(str(ipaddress.ip_address(address)), int(found[2] or 0), int(found[3]))
    except ValueError:
        raise SandboxError(f"{address!r} in the port {text!r} is not an IP address") from None
    if not (port.host <= 0xFFFF and 0 < port.guest <= 0xFFFF):
        raise SandboxError(f"ports go from 1 to 65535: {text!r}")
    return port


def to_stored(texts: Iterable[str]) -> list[str]:
    ports = list(dict.fromkeys(map(parse, texts)))
    if len(ports) > MAX_PORTS:
        raise SandboxError(f"a sandbox publishes up to {MAX_PORTS} ports")
    fixed = [port[:2] for port in ports if port.host]
    if twice := next((host for address, host in fixed if fixed.count((address, host)) > 1), None):
        raise SandboxError(f"the host's port {twice} is given twice")
    return list(map(str, ports))


def within(wanted: list[str], offered: list[str]) -> list[str]:
    if extra := set(wanted) - set(offered):
        raise NotOffered(f"the server's --publish does not offer {min(extra)}: use a forward")
    return wanted


def not_fixed(stored: Iterable[str]) -> list[str]:
    """The published ports that are picked anew, and so suit several sandboxes at once."""
    return [text for text in stored if not parse(text).host]


def check_shareable(texts: Iterable[str]) -> None:
    """Raise for a fixed port among options that are to start many sandboxes."""
    if fixed := next((port for port in map(parse, texts) if port.host), None):
        raise SandboxError(f"sandboxes cannot share the port {fixed.host}: give 0, to pick any")


def cannot_publish(port: Port, error: OSError) -> SandboxError:
    reason = os.strerror(error.errno or 0)
    return SandboxError(f"cannot publish port {port.host} on {port.address}: {reason}")
