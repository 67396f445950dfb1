"""Which names and ports a guest may reach, in what way, and at which addresses."""

import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from keelvm_build.host.addresses import is_public

from ..errors import SandboxError, require_extra
from .only import Asked, Matcher, parse_only

MAX_RULES = 1000
HTTP_PORT, HTTPS_PORT = 80, 443

# How the gateway goes on to the upstream. It passes "tls" and "tcp" on unopened.
Transport = Literal["https", "http", "tls", "tcp"]

_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"
_NAME = re.compile(rf"(?=.{{1,253}}$)(?:{_LABEL}\.)*(?!\d+$){_LABEL}")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9_.-]+))(?::(\d{1,5}))?")
_TARGET = re.compile(r"(?:(https?)://)?(.*?)(?::([0-9]{1,9}))?/?", re.DOTALL)
_PASS, _PRIVATE, _ONLY = ",tls=pass", ",private", ",only="
_END = "-----END CERTIFICATE-----"
_CERTIFICATE = re.compile(rf"-----BEGIN CERTIFICATE-----.+?{_END}", re.DOTALL)
_MAX_CA = 1 << 20


class _Target(NamedTuple):
    pattern: str
    port: int
    transport: Transport
    only: tuple[str, ...] = ()


class Rule(Struct, frozen=True, omit_defaults=True):
    """One name or wildcard that the gateway lets the guest reach, on one port."""

    # NAME, http://NAME, NAME:PORT or NAME[:PORT],tls=pass. Each `,only=` is a part of it, so that
    # a version that does not know those refuses the rule, and does not allow the whole name.
    name: str
    route: tuple[str, int] | None = None  # Where to connect, in place of the name's own address.
    ca: str | None = None  # PEM, in place of the host's roots.
    private: bool = False  # The name may resolve to an address that is not public.

    @property
    def pattern(self) -> str:
        """The name or the wildcard alone."""
        return _split(self.name).pattern

    @property
    def port(self) -> int:
        return _split(self.name).port

    @property
    def transport(self) -> Transport:
        return _split(self.name).transport

    @property
    def only(self) -> tuple[str, ...]:
        """Each is METHOD:/PATH. With none, the rule covers every request."""
        return _split(self.name).only

    @property
    def whole(self) -> "Rule":
        """The same for every request."""
        return self.with_only(()) if self.only else self

    def with_only(self, paths: Iterable[str]) -> "Rule":
        target = _split(self.name)._replace(only=tuple(dict.fromkeys(paths)))
        return structs.replace(self, name=_join(target))

    def covers(self, asked: Asked) -> bool:
        return not self.only or _matcher(self.name).covers(asked)

    def covers_paths_of(self, other: "Rule") -> bool:
        if not (self.only and other.only):
            return not self.only
        return all(map(_matcher(self.name).covers_all, {*other.only} - {*self.only}))

    @property
    def is_public_only(self) -> bool:
        """Whoever owns a name picks its address, and could pick one that leads inward."""
        return not (self.route or self.private)

    def for_just(self, name: str) -> str:
        """The text of a rule that allows the same for one name."""
        return _join(_split(self.name)._replace(pattern=name))

    def __str__(self) -> str:
        if not self.route:
            return self.name + _PRIVATE * self.private
        start, comma, option = self.name.partition(",")
        return f"{start}={format_address(*self.route)}{comma}{option}"


def require_gateway() -> None:
    require_extra("the gateway", "gateway", ["cryptography", "h11", "h2"])


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def is_well_formed(rule: Rule) -> bool:
    """Check a rule that has come as a record, and not as text. This reads no file."""
    with suppress(SandboxError):
        return parse_without_ca(rule.name).name == rule.name
    return False


def as_name(text: str | None) -> str | None:
    """A guest's text as a host name in normal form, or None if it is not one."""
    name = (text or "").removesuffix(".")
    return name.lower() if name.isascii() and is_name(name.lower()) else None


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_name(text: str) -> str:
    """One host name. People also write it as the start of an HTTPS URL."""
    name = text.strip().lower().removeprefix("https://").removesuffix("/").removesuffix(":443")
    return _parse_pattern(name, text, wildcard=False)


def parse_pattern(text: str) -> str:
    """A host name or a wildcard."""
    return _parse_pattern(text.strip().lower(), text, wildcard=True)


def parse(text: str) -> Rule:
    """[http://]NAME[:PORT][=HOST[:PORT]][,only=METHOD:/PATH]...[,tls=pass][,private][,ca=FILE]"""
    rest, has_ca, file = text.partition(",ca=")
    rule = parse_without_ca(rest)
    if _ONLY in file:
        raise SandboxError(f"ca=FILE has to come last in {text!r}")
    if has_ca and rule.transport != "https":
        raise SandboxError(f"ca= has no use in {text!r}: the gateway opens no TLS for that rule")
    return structs.replace(rule, ca=_read_ca(Path(file).expanduser())) if has_ca else rule


def forbidden_address(rule: Rule, addresses: Iterable[str]) -> str | None:
    if not rule.is_public_only:
        return None
    return next((address for address in addresses if not is_public(address)), None)


def parse_without_ca(text: str) -> Rule:
    rest, *words = text.split(",")
    options, paths = set(), []
    for word in (f",{word.strip()}" for word in words):
        if word.lower().startswith(_ONLY):
            paths.append(parse_only(word[len(_ONLY) :]))
        elif word.lower() in (_PASS, _PRIVATE):
            options.add(word.lower())
        else:
            raise SandboxError(
                f"{text[:200]!r} is not a rule: only=METHOD:/PATH, tls=pass, private or ca=FILE "
                f"can follow a comma, and not {word[1:200]!r}. Each name needs a rule of its own"
            )
    start, is_routed, address = rest.partition("=")
    target = _parse_target(start, passes_tls=_PASS in options)
    if paths and target.transport in ("tls", "tcp"):
        raise SandboxError(f"only= has no use on {_join(target)}, which is passed on unopened")
    target = target._replace(only=tuple(dict.fromkeys(paths)))
    if not is_routed:
        return Rule(_join(target), private=_PRIVATE in options)
    found = _ADDRESS.fullmatch(address.strip())
    if not found or not 0 < (port := int(found[3] or target.port)) <= 0xFFFF:
        raise SandboxError(f"{address!r} is not an address such as 127.0.0.1:8443")
    return Rule(_join(target), (found[1] or found[2], port))


def _parse_target(text: str, *, passes_tls: bool) -> _Target:
    found = _TARGET.fullmatch(text.strip().lower())
    assert found
    scheme, pattern = found[1], _parse_pattern(found[2], text, wildcard=True)
    usual = HTTP_PORT if scheme == "http" else HTTPS_PORT
    if not 0 < (port := int(found[3] or usual)) <= 0xFFFF:
        raise SandboxError(f"{port} is not a port: those go from 1 to 65535")
    if scheme and port != usual:
        raise SandboxError(
            f"{text!r} is not a rule: {scheme}:// is for port {usual}, "
            f"and {pattern}:{port} allows port {port}"
        )
    if passes_tls and port == HTTP_PORT:
        raise SandboxError(f"{text!r} is not a rule for TLS, so it cannot have tls=pass")
    if passes_tls:
        return _Target(pattern, port, "tls")
    if port == HTTPS_PORT:
        return _Target(pattern, port, "https")
    return _Target(pattern, port, "http" if scheme else "tcp")


def _parse_pattern(name: str, typed: str, *, wildcard: bool) -> str:
    if wildcard and name == "*":
        return name
    prefix = "*." if wildcard and name.startswith("*.") else ""
    name = name.removeprefix(prefix).removesuffix(".")
    name = name if name.isascii() else _to_ascii(name)
    if not is_name(name):
        example = "api.example.com or *.example.com" if wildcard else "api.example.com"
        raise SandboxError(
            f"{typed!r} is not a name such as {example}: the gateway goes by whole names, "
            "and by no address or path"
        )
    return prefix + name


def _join(target: _Target) -> str:
    if target.only:
        return _ONLY.join([_join(target._replace(only=())), *target.only])
    if target.transport == "http":
        return f"http://{target.pattern}"
    port = "" if target.port == HTTPS_PORT else f":{target.port}"
    return target.pattern + port + _PASS * (target.transport == "tls")


@lru_cache(maxsize=2 * MAX_RULES)  # Each request looks at every rule.
def _split(name: str) -> _Target:
    """The reverse of `_join`."""
    start, *paths = name.split(_ONLY)
    if paths:
        return _split(start)._replace(only=tuple(paths))
    if name.startswith("http://"):
        return _Target(name.removeprefix("http://"), HTTP_PORT, "http")
    pattern, _, port = name.removesuffix(_PASS).partition(":")
    if name.endswith(_PASS):
        return _Target(pattern, int(port or HTTPS_PORT), "tls")
    return _Target(pattern, int(port), "tcp") if port else _Target(name, HTTPS_PORT, "https")


@lru_cache(maxsize=MAX_RULES)
def _matcher(name: str) -> Matcher:
    return Matcher(_split(name).only)


def _to_ascii(name: str) -> str:
    """Empty if it is no valid international name."""
    import idna  # Here, to keep it off the start of every command.

    try:
        return idna.encode(name, uts46=True).decode()
    except idna.IDNAError:
        return ""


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
