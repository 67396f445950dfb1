"""What an agent may reach: its model's routes, with the keys that the user has."""

import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from ..config import secrets
from ..config.secrets import Given, SecretFunction
from ..errors import SandboxError
from .spec import Agent, Api


class Access(NamedTuple):
    rules: dict[str, str]  # By their hosts.
    secrets: dict[str, str | SecretFunction | None]
    env: dict[str, str]
    words: dict[str, str]  # What {key} and {url} stand for in the agent's settings.
    values: list[str]  # Of each key that we can see, used or not.


def for_agent(agent: Agent, given: Given | None, env: Mapping[str, str]) -> Access:
    """`given` are the caller's own secrets, and `env` the caller's variables for the guest."""
    spec = agent.spec
    own = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given or ())
    bound, keys = secrets.bindings(own), [key for api in spec.apis for key in api.keys]
    values = [os.environ.get(key, "").strip() for key in (*keys, *bound)]
    values += [value.strip() for value in own.values() if isinstance(value, str)]
    access = Access({}, own, dict(spec.env), {}, [value for value in values if len(value) >= 8])
    for name, value in env.items():
        if name in keys or any(known in value for known in access.values):
            raise SandboxError(f"the variable {name} would show the guest a key: leave it out")
    for api in spec.apis:
        if not api.follows and os.environ.get(api.url_variable or ""):
            continue  # The key is another server's, and the agent would take it to the usual one.
        found = [key for key in api.keys if key in bound]
        if found := found or [key for key in api.keys if os.environ.get(key, "").strip()]:
            _add(access, api, found[0], is_bound=found[0] in bound)
    if spec.apis and not access.rules:
        names = " or ".join(f"${key}" for key in keys)
        raise SandboxError(f"{agent.name} needs a key: set {names}. The guest never sees it")
    access.env.update({name: os.environ[name] for name in spec.from_host if os.environ.get(name)})
    access.env.update(env)
    return access


def _add(access: Access, api: Api, key: str, *, is_bound: bool) -> None:
    url = api.url
    # The key is then another server's, and must not go to the usual one.
    if api.url_variable and (chosen := os.environ.get(api.url_variable, "").strip()):
        url = access.env[api.url_variable] = chosen.rstrip("/")
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(":443")
    if parts.scheme != "https" or {*"@:,=*"} & {*host} or {*",*"} & {*parts.path}:
        raise SandboxError(
            f"${api.url_variable or 'url'} must be https://NAME[/PATH]. For a server at another "
            "address or port, give it a name there, and add --allow NAME=ADDRESS:PORT"
        )
    routes = (route.replace(":", f":{parts.path}", 1) for route in api.only)
    before = access.rules.get(host, host)
    access.rules[host] = ",".join([before, *(f"only={route}" for route in routes)])
    if not is_bound:
        access.secrets[f"{key}@{host}"] = secrets.checked(key, os.environ[key])
    for name, value in api.env.items():
        access.env.setdefault(name, value)
    access.words.setdefault("{key}", key)
    access.words.setdefault("{url}", url)
