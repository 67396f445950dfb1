"""Secrets whose values come from a function, which is asked again."""

import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import anyio

from vsock_rpc.internal import Background

from ..config import secrets
from ..config.secrets import Given, SecretFunction
from ..errors import NoSuchSandbox, SandboxError
from ..hosts.base import Handle
from . import ABSENT, POLL, RETRY, call

log = logging.getLogger("keelvm")

_USUAL_LIFE = 300.0
_SHORTEST_LIFE = 1.0
_USED_PART = 0.9  # Of a value's life, so that none expires on its way.
_AFTER_FAILURE = 10.0


class Source:
    """A function and its last value. A sandbox and its forks share one."""

    def __init__(self, name: str, function: SecretFunction) -> None:
        self.value = ""
        self._name, self._function = name, function
        self._ends = 0.0  # Unix time, which goes on while the machine sleeps.
        self._lock = anyio.Lock()

    @property
    def left(self) -> float:
        return max(self._ends - time.time(), 0)

    async def fetch(self) -> None:
        result = await call(self._function)
        value, life = result if isinstance(result, tuple) else (result, _USUAL_LIFE)
        if not isinstance(life, int | float) or math.isnan(life):
            raise SandboxError(f"the life of the secret {self._name} must be a number of seconds")
        self.value = secrets.checked(self._name, value)
        self._ends = time.time() + max(life * _USED_PART, _SHORTEST_LIFE)

    async def refresh(self, refused: str | None) -> None:
        """Fetch a value if the last has expired or is `refused`. A failure leaves the last."""
        async with self._lock:
            try:
                if not self.left or self.value == refused:
                    await self.fetch()
            except Exception as error:
                self._ends = time.time() + _AFTER_FAILURE
                log.warning("the secret %s was not renewed: %s", self._name, error)


async def first_values(given: Given | None) -> tuple[dict[str, str], dict[str, Source]]:
    """The values that the caller has passed, with the sources of those that are functions."""
    values, sources = {}, dict[str, Source]()
    for name, value in secrets.passed(given).items():
        if callable(value):
            await sources.setdefault(name, Source(name, value)).fetch()
        values[name] = sources[name].value if callable(value) else value
    return values, sources


class Renewer:
    """Keeps the values of one sandbox, and of its handle, up to date."""

    def __init__(self, handle: Handle) -> None:
        self.sources: dict[str, Source] = {}
        self._handle = handle
        self._id = os.urandom(8).hex()
        self._tasks: dict[str, Background] = {}

    def start(self, sources: Mapping[str, Source]) -> None:
        self.sources |= sources
        for name, source in sources.items():
            self._tasks[name] = Background(partial(self._run, name, source))

    async def report_in(self) -> None:
        """A new supervisor passes a 401 on, until it has heard that there is a function."""
        for name in [*self.sources]:
            with suppress(*ABSENT):
                await self._handle.watch_secret(name, self._id, 0)

    async def replace(self, given: Given) -> None:
        info, names = await self._handle.describe(), [*dict.fromkeys(map(secrets.name_of, given))]
        listed = info.secrets if info else []
        moved = secrets.bindings([spec for spec in given if "@" in spec])
        secrets.check_bound(names, [*map(secrets.name_of, listed), *moved])
        moved = {n: hosts for n, hosts in moved.items() if {f"{n}@{h}" for h in hosts} - {*listed}}
        passed, sources = await first_values(given)
        values = secrets.values(names, passed)
        await self.stop(names)
        self._handle.secrets = {**self._handle.secrets, **values}
        if moved:
            specs = [spec for spec in listed if secrets.name_of(spec) not in moved]
            specs += [f"{name}@{host}" for name, hosts in moved.items() for host in hosts]
            await self._handle.update({"secrets": specs})
        await self._handle.wake()
        if await self._handle.is_running():
            for name in names:
                await self._handle.set_secrets({name: values[name]}, self._id * (name in sources))
        self.start(sources)
        await self.report_in()

    async def stop(self, names: list[str] | None = None) -> None:
        for name in [*self._tasks] if names is None else names:
            self.sources.pop(name, None)
            if task := self._tasks.pop(name, None):
                await task.stop()

    async def _run(self, name: str, source: Source) -> None:
        handle, sent = self._handle, self._handle.secrets.get(name)
        while True:
            try:
                await source.refresh(None)
                handle.secrets = {**handle.secrets, name: source.value}  # For a resume too.
                wait = min(source.left, POLL) if source.value == sent else 0
                if (news := await handle.watch_secret(name, self._id, wait)) == "replaced":
                    self.sources.pop(name, None)
                    return
                if news == "refused":
                    await source.refresh(sent)
                if news == "refused" or source.value != sent:
                    handle.secrets = {**handle.secrets, name: (value := source.value)}
                    await handle.set_secrets({name: value}, self._id)
                    sent = value
            except NoSuchSandbox:
                return
            except ABSENT:
                await anyio.sleep(RETRY)
