"""Which names a guest may reach, and at which addresses."""

import ipaddress
import re
import ssl
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from vsock_rpc.internal import matches

from ..errors import SandboxError, require_extra

MAX_RULES = 1000

_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_NAME = re.compile(rf"(?=.{{1,253}}$)(?:{_LABEL}\.)*(?!\d+$){_LABEL}")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9_.-]+))(?::(\d{1,5}))?")
_END = "-----END CERTIFICATE-----"
_CERTIFICATE = re.compile(rf"-----BEGIN CERTIFICATE-----.+?{_END}", re.DOTALL)
_MAX_CA = 1 << 20
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_UNICAST = ipaddress.ip_network("2000::/3")


class Rule(Struct, frozen=True, omit_defaults=True):
    """One name or wildcard that the gateway lets the guest reach."""

    name: str
    route: tuple[str, int] | None = None  # Where to connect, in place of the name's own address.
    ca: str | None = None  # PEM, in place of the host's roots.

    def __str__(self) -> str:
        if not self.route:
            return self.name
        host, port = self.route
        return f"{self.name}={f'[{host}]' if ':' in host else host}:{port}"


def require_gateway() -> None:
    require_extra("the gateway", "gateway", ["cryptography", "h11", "h2"])


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def parse_name(text: str, *, wildcard: bool = True) -> str:
    """People also write the name as the start of a URL."""
    name = text.strip().lower().removeprefix("https://").removesuffix("/").removesuffix(":443")
    if wildcard and name == "*":
        return name
    prefix = "*." if wildcard and name.startswith("*.") else ""
    name = name.removeprefix(prefix).removesuffix(".")
    name = name if name.isascii() else _to_ascii(name)
    if not is_name(name):
        example = "api.example.com or *.example.com" if wildcard else "api.example.com"
        raise SandboxError(
            f"{text!r} is not a name such as {example}: the gateway goes by whole names, "
            "for HTTPS on port 443, and by no address or path"
        )
    return prefix + name


def parse(text: str) -> Rule:
    """NAME[=HOST[:PORT]][,ca=FILE]"""
    rest, has_ca, file = text.partition(",ca=")
    name, is_routed, address = rest.partition("=")
    route = None
    if is_routed:
        found = _ADDRESS.fullmatch(address.strip())
        if not found or not 0 < int(found[3] or 443) <= 0xFFFF:
            raise SandboxError(f"{address!r} is not an address such as 127.0.0.1:8443")
        route = found[1] or found[2], int(found[3] or 443)
    return Rule(parse_name(name), route, _read_ca(Path(file).expanduser()) if has_ca else None)


def merge(rules: Iterable[Rule]) -> list[Rule]:
    """Of two rules for one name, the later stays."""
    merged = list({rule.name: rule for rule in rules}.values())
    if len(merged) > MAX_RULES:
        raise SandboxError(f"a sandbox takes up to {MAX_RULES} rules")
    return merged


def changed(rules: Sequence[Rule], add: Sequence[Rule], remove: Sequence[str]) -> list[Rule]:
    for name in set(remove) - {rule.name for rule in rules}:
        wider = find(rules, name)
        raise SandboxError(
            f"no rule is for just {name}" + (f": {wider.name} allows it" if wider else "")
        )
    return merge(rule for rule in (*rules, *add) if rule.name not in remove)


def find(rules: Sequence[Rule], name: str) -> Rule | None:
    """An exact rule wins, and then the longest wildcard."""
    fitting = (rule for rule in rules if matches(rule.name, name))
    return max(fitting, key=lambda rule: (rule.name == name, len(rule.name)), default=None)


def forbidden_address(rule: Rule, addresses: Iterable[str]) -> str | None:
    """Under a wildcard, the guest picks the name, and so could pick one that leads inward."""
    if rule.route or not rule.name.startswith("*"):
        return None
    return next((address for address in addresses if not _is_public(address)), None)


def _to_ascii(name: str) -> str:
    """Empty if it is no valid international name."""
    import idna  # Here, to keep it off the start of every command.

    try:
        return idna.encode(name, uts46=True).decode()
    except idna.IDNAError:
        return ""


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            address = inner
        elif address not in _UNICAST:
            return False
    return address.is_global and not address.is_multicast


def _read_ca(path: Path) -> str:
    """Only the certificates are kept: the file may hold a key too."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_CA + 1)
    if len(text) > _MAX_CA:
        raise SandboxError(f"{path} is over 1 MiB, which is too much for a CA")
    # Past the last end mark, each start mark would cost a search of all the rest.
    before, end, _ = text.rpartition(_END)
    pem = "\n".join(_CERTIFICATE.findall(before + end))
    if not _is_pem(pem):
        raise SandboxError(f"{path} holds no certificate in PEM")
    return pem


@lru_cache(maxsize=8)  # Many rules may name one large bundle.
def _is_pem(pem: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        return False
    return True
