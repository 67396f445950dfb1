"""The sandbox type itself: what Inspect calls around a task and each of its samples."""

import os
import re
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

from inspect_ai.util import SandboxEnvironment, sandboxenv

from keelvm import AsyncPool, AsyncSandbox, NoSuchSandbox, NoSuchSnapshot, SandboxError

from . import setups
from .environments import VmEnvironment

LABEL = "inspect"  # Its value is the task's name.
POOL_SIZE = 4

_NAME = re.compile(r"inspect-[0-9a-f]{12}")


class _Prepared(NamedTuple):
    setup: setups.Setup
    pool: AsyncPool
    resources: AsyncExitStack


_prepared: dict[object, _Prepared] = {}  # By config.


@sandboxenv(name="keelvm")
class KeelvmSandboxEnvironment(VmEnvironment):
    """A task's sandbox is set up once, and each sample gets a copy of it from a pool."""

    @classmethod
    def config_files(cls) -> list[str]:
        names = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*names, "Dockerfile"]

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * len(os.sched_getaffinity(0))

    @classmethod
    async def task_init(cls, task_name: str, config: Any) -> None:
        if setups.uses_metadata(config) or config in _prepared:
            return
        size = (setup := await setups.load(config, {})).pool_size
        size = int(os.environ.get("KEELVM_INSPECT_POOL") or (POOL_SIZE if size is None else size))
        if not size:
            return
        async with AsyncExitStack() as resources:
            async with await setup.start(None, {}) as box:
                snapshot = await box.snapshot(_new_name())
            resources.push_async_callback(_remove_snapshot, snapshot)
            pool = await resources.enter_async_context(AsyncPool(size, snapshot=snapshot))
            _prepared[config] = _Prepared(setup, pool, resources.pop_all())

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Any, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        labels = {LABEL: task_name}
        if prepared := _prepared.get(config):
            setup, box = prepared.setup, await prepared.pool.take(_new_name(), labels=labels)
        else:
            setup = await setups.load(config, metadata)
            box = await setup.start(_new_name(), labels)
        return {**setup.environments(box)}

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Any, cleanup: bool) -> None:
        if prepared := _prepared.pop(config, None):
            await prepared.resources.aclose()
        if not cleanup:
            print("To remove the sandboxes in `keelvm ls`: inspect sandbox cleanup keelvm")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        names = [info.name for info in await AsyncSandbox.list(labels={LABEL: None})]
        if id and id not in names:
            raise SandboxError(f"Inspect has left no sandbox {id!r}")
        for name in [id] if id else names:
            with suppress(NoSuchSandbox):
                await (await AsyncSandbox.connect(name, stopped_ok=True)).remove()
        for info in () if id else await AsyncSandbox.list_snapshots():
            if _NAME.fullmatch(info.name):
                await _remove_snapshot(info.name)


def _new_name() -> str:
    return f"inspect-{os.urandom(6).hex()}"


async def _remove_snapshot(name: str) -> None:
    with suppress(NoSuchSnapshot):
        await AsyncSandbox.remove_snapshot(name)
