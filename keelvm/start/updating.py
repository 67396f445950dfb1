"""Changing the options of a sandbox that exists."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from keelvm_build import store
from vsock_rpc.internal import in_thread

from ..config import secrets
from ..config.generated import VmOptions
from ..config.options import BY_NAME
from ..config.policy import Policy
from ..errors import AlreadyRunning, SandboxError
from ..home import records
from ..home.folders import Folder
from ..home.records import Config
from ..supervisor import client
from ..supervisor.protocol import Update
from . import mounting
from .resolve import resolve

_AT_ONCE = ("allow", "secrets", "user", "ports", "lifetime", "idle_timeout", "on_idle")


async def update(
    folder: Folder,
    given: VmOptions,
    unlabel: Sequence[str],
    known: Mapping[str, str],
    policy: Policy | None,
) -> list[str]:
    """Returns the options that wait for its next boot. `known` are the values of secrets."""

    def store_it() -> None:
        with folder.locked():
            records.save(folder.config_file, request.apply(client.config_of(folder)), durable=True)

    folder.require()
    before = client.config_of(folder)
    request = await in_thread(partial(_plan, before, given, unlabel, policy))
    after = request.apply(before)
    while not await client.wait_until_ready(folder):
        with suppress(AlreadyRunning):
            await in_thread(store_it)
            break
    else:
        # Only someone who has a secret's value may send it to another host.
        bound = [name for name, hosts in after.secrets.items() if hosts != before.secrets.get(name)]
        request.secrets = secrets.values(bound, known)
        await client.send(folder, request, "was not changed")
    return [name for name in given if name in after.pending]


def _plan(
    before: Config, given: VmOptions, unlabel: Sequence[str], policy: Policy | None
) -> Update:
    for option in map(BY_NAME.__getitem__, given):
        if option.scope == "start":
            raise SandboxError(f"{option.long_flag} is for one start, and is not remembered")
        if option.name in ("image", "root_disk", "arch"):
            raise SandboxError(f"a sandbox's disk depends on its {option.name}: make a new one")
    with store.using():
        after = resolve(given, before.at_next_boot, policy)
    if given.keys() & {"mounts", "vmm", "on_idle"} and after.mounts:
        mounting.check(after, {})
    old, new = msgspec.to_builtins(before), msgspec.to_builtins(after)
    changed = {name: new[name] for name in new if new[name] != old[name] and name in BY_NAME}
    changed.pop("labels", None)
    fields = {name: new[name] for name in _AT_ONCE if name in given}
    if given.keys() - {"labels", *_AT_ONCE}:
        fields["pending"] = {name: value for name, value in changed.items() if name not in _AT_ONCE}
    return Update(fields, dict.fromkeys(unlabel) | {**(given.get("labels") or {})})
