"""The `secrets` option: which secret is for which host, and where its value comes from."""

import os
import re
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from typing import Literal

from ..errors import NotOffered, SandboxError
from . import rules, rulesets

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_HEADER = re.compile(r"[a-z0-9][a-z0-9_.-]{0,99}")
_NAMED = ",header="
_VALUE = re.compile(r"[ -~]{1,16384}")

Fresh = str | tuple[str, float]  # A value, or one with the seconds that it lasts.
SecretFunction = Callable[[], Fresh | Awaitable[Fresh]]
Given = Mapping[str, str | SecretFunction | None] | Sequence[str]
# What a sandbox has to say to whoever provides a secret's values.
News = Literal["nothing", "refused", "replaced"]


class Complete(dict[str, str]):
    """A remote client's secret values. A missing one is never taken from our environment."""


def bindings(given: Given) -> dict[str, list[str]]:
    """From each NAME@HOST[,header=HEADER], what follows the @, by the names."""
    places: dict[str, list[str]] = {}
    for spec in given:
        name, at, place = spec.strip().partition("@")
        host, headers = split(place.lower().replace(", ", ","))
        if not (at and _VARIABLE.fullmatch(name) and all(map(is_header, headers))) or "=" in host:
            # It is not shown, since someone may have put the value into it.
            raise SandboxError(
                "a secret is given as NAME@HOST[,header=HEADER], with its value apart from that"
            )
        places.setdefault(name, []).append(_NAMED.join([rules.parse_name(host), *headers]))
    return places


def split(place: str) -> tuple[str, list[str]]:
    """The host, and the headers that the user has named."""
    host, *headers = place.split(_NAMED)
    return host, headers


def is_header(text: str) -> bool:
    return bool(_HEADER.fullmatch(text))


def within(wanted: dict[str, list[str]], offered: dict[str, list[str]]) -> dict[str, list[str]]:
    """A server's own secret goes only where its operator has said. A client's goes anywhere."""
    for name in wanted.keys() & offered.keys():
        if set(wanted[name]) - {*offered[name], *(split(place)[0] for place in offered[name])}:
            raise NotOffered(f"the server's own secret {name} is for other hosts or headers")
    return wanted


def check_rules(bound: Mapping[str, list[str]], allow: Sequence[rules.Rule]) -> None:
    """Raise if the rules give a secret no way to its host."""
    for name, places in bound.items():
        for host, _ in map(split, places):
            rule = rulesets.find(allow, host) or rulesets.find(allow, host, rules.HTTP_PORT)
            if not rule:
                raise SandboxError(f"the secret {name} is for {host}, so allow that name too")
            if rule.transport != "https":
                raise SandboxError(
                    f"the secret {name} is for {host}, but the rule {rule} cannot carry it: "
                    f"it goes only into HTTPS that the gateway opens, as the rule {host} allows"
                )


def check_bound(names: Iterable[str], bound: Container[str]) -> None:
    if any(name not in bound for name in names):  # It is not shown, since it may be a value.
        raise SandboxError("the sandbox has no secret of that name: give NAME@HOST at a start")


def name_of(spec: str) -> str:
    return spec.strip().partition("@")[0]


def passed(given: Given | None) -> dict[str, str | SecretFunction]:
    """The values and the functions that the caller gave along with the names."""
    values: dict[str, str | SecretFunction] = {}
    for spec, value in given.items() if isinstance(given, Mapping) else ():
        if value is not None and values.setdefault(name_of(spec), value) != value:
            raise SandboxError(f"the secret {name_of(spec)} is given two values")
    return values


def values(names: Iterable[str], known: Mapping[str, str]) -> dict[str, str]:
    """The secrets' values. Any that the caller has not passed comes from our environment."""
    ours = {} if isinstance(known, Complete) else os.environ
    found = {name: known.get(name, ours.get(name, "")) for name in names}
    if name := next((name for name, value in found.items() if not value.strip()), None):
        fix = "give it" if isinstance(known, Complete) else f"set ${name} on the host, or give it"
        raise SandboxError(f"the secret {name} has no value: {fix} again at a start")
    return {name: checked(name, value) for name, value in found.items()}


def checked(name: str, value: object) -> str:
    if not (isinstance(value, str) and _VALUE.fullmatch(value.strip())):
        raise SandboxError(f"the secret {name} must be one line of ASCII, to go into a header")
    return value.strip()
