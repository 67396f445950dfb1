"""Changing a sandbox's rules, whether or not it runs."""

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec

from msgspec import structs

from .. import lifecycle
from ..config import rules
from ..errors import AlreadyRunning, NoSuchSandbox, SandboxError
from ..home import records
from ..home.folders import Folder
from ..orders import ChangeRules


def require_extra() -> None:
    if not all(map(find_spec, ("cryptography", "h11", "h2"))):
        raise SandboxError("the gateway needs more packages: pip install 'keelvm[gateway]'")


async def change(folder: Folder, add: Iterable[str] = (), remove: Iterable[str] = ()) -> None:
    require_extra()
    order = ChangeRules(list(map(rules.parse, add)), list(map(rules.parse_name, remove)))
    while not await lifecycle.wait_until_ready(folder):
        if not folder.config():
            raise NoSuchSandbox(f"no sandbox is named {folder.name!r}")
        with suppress(AlreadyRunning):
            _change_at_rest(folder, order)
            return
    await lifecycle.order(folder, order, "could not change its rules")


def _change_at_rest(folder: Folder, order: ChangeRules) -> None:
    lock = folder.claim()
    try:
        if config := folder.config():
            allow = rules.changed(config.allow, order.add, order.remove)
            records.save(folder.config_file, structs.replace(config, allow=allow), durable=True)
    finally:
        os.close(lock)
