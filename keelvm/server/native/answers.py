"""Making a call safe to repeat, by keeping its answer under its Idempotency-Key."""

import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from vsock_rpc.internal import in_thread

from ..errors import ApiError

KEPT = 600  # Seconds.
RETRY = 503  # An answer with this status is not kept, and the client repeats its call.

Answer = tuple[int, bytes]  # A status and a body.


class Answers:
    """Recent answers, in files that outlast a restart. An empty one marks a call under way."""

    def __init__(self, folder: Path, group: TaskGroup) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._group = folder, group
        self._running: dict[str, anyio.Event] = {}

    async def once(
        self, key: str | None, owner: str, work: Callable[[bool], Awaitable[Answer]]
    ) -> Answer:
        """`work` is told whether an earlier server has begun the same call, and must not raise.

        It runs in `group`: uvicorn's way of cancelling a request would also cut its undoing short.
        """
        if key is None:
            return await work(False)
        if not re.fullmatch(r"[0-9A-Za-z-]{16,64}", key):
            raise ApiError(400, "An Idempotency-Key is 16 to 64 letters, digits and hyphens")
        key = f"{owner}+{key}"
        while earlier := self._running.get(key):
            await earlier.wait()
        has_begun = (path := self._folder / key).exists()
        if has_begun and (kept := path.read_bytes()).endswith(b"\n"):
            return int(kept[:3]), kept[3:-1]
        self._running[key] = done = anyio.Event()
        answer = RETRY, b""

        async def run() -> None:
            nonlocal answer
            try:
                with suppress(OSError):  # A full disk must not keep a sandbox from being removed.
                    path.touch()
                if (answer := await work(has_begun))[0] != RETRY:
                    with suppress(OSError):
                        path.write_bytes(b"%d%s\n" % answer)
            finally:
                self._running.pop(key).set()

        self._group.start_soon(run)
        await done.wait()
        return answer

    async def forget_old(self) -> None:
        def sweep() -> None:
            for path in self._folder.iterdir():
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > KEPT and path.name not in self._running:
                        path.unlink()

        while True:
            await in_thread(sweep)
            await anyio.sleep(KEPT / 4)
