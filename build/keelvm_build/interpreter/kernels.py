"""In the guest: one IPython kernel for each context, and its messages as E2B's SDK reads them."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from jupyter_client.manager import AsyncKernelManager

Json = dict[str, Any]

_SANDBOX_ENV = Path("/run/keelvm-envs.json")
_STARTUP = f"exec({Path(__file__).with_name('startup.py').read_text()!r}, {{}})"
# All sandboxes of a template begin with the same memory, and so with the same random state.
_RESEED = "__import__('random').seed(); __import__('numpy.random').random.seed()"
_FORMATS = {"text/plain": "text", "text/html": "html", "text/markdown": "markdown"}
_FORMATS |= {"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpeg", "e2b/data": "data"}
_FORMATS |= {"application/pdf": "pdf", "text/latex": "latex", "application/json": "json"}
_FORMATS |= {"application/javascript": "javascript"}
_POLL = 0.25
_START_TIMEOUT = 300


class Context:
    def __init__(self, name: str, cwd: str) -> None:
        self.description = {"id": name, "language": "python", "cwd": cwd}
        self._turn = asyncio.Lock()
        self._manager: Any = None
        self._client: Any = None
        self._is_used = False

    async def restart(self) -> None:
        """Also for its first start. Code that is running ends with an error."""
        await self.stop()
        async with self._turn:
            await self._start()

    async def stop(self) -> None:
        if self._manager and self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)

    async def run(self, code: str, env: dict[str, str], gone: asyncio.Event) -> AsyncIterator[Json]:
        """Yields what the code puts out. It is interrupted when `gone` is set."""
        async with self._turn:
            if gone.is_set():
                return
            if not await self._manager.is_alive():
                await self._start()
            if not self._is_used:
                own = json.loads(_SANDBOX_ENV.read_text()) if _SANDBOX_ENV.exists() else {}
                await self._run_quietly(f"{_RESEED}; __import__('os').environ.update({own!r})")
                self._is_used = True
            if env:
                await self._run_quietly(f"get_ipython().keelvm_set_env({env!r})")
            async for message in self._messages(code, gone, silent=False):
                if output := _translate(message["msg_type"], message["content"]):
                    yield output
            if env and await self._manager.is_alive():
                await self._run_quietly("get_ipython().keelvm_restore_env()")

    async def _start(self) -> None:
        if self._client:
            self._client.stop_channels()
        await self.stop()
        sockets = f"/run/kernel-{os.urandom(8).hex()}"
        self._manager, self._is_used = AsyncKernelManager(transport="ipc", ip=sockets), False
        await self._manager.start_kernel(
            cwd=self.description["cwd"], extra_arguments=["--HistoryManager.enabled=False"]
        )
        self._client = self._manager.client()
        self._client.start_channels(stdin=False, hb=False)
        await self._client.wait_for_ready(_START_TIMEOUT)
        await self._run_quietly(_STARTUP)

    async def _run_quietly(self, code: str) -> None:
        async for message in self._messages(code, asyncio.Event(), silent=True):
            if message["msg_type"] == "error":
                raise RuntimeError("{ename}: {evalue}".format_map(message["content"]))

    async def _messages(
        self, code: str, gone: asyncio.Event, *, silent: bool
    ) -> AsyncIterator[Json]:
        asked = self._client.execute(code, silent, allow_stdin=False, stop_on_error=False)
        has_begun = is_interrupted = False
        while True:
            if gone.is_set() and has_begun and not is_interrupted:  # Earlier, it would be ignored.
                await self._manager.interrupt_kernel()
                is_interrupted = True
            try:
                message = await self._client.get_iopub_msg(timeout=_POLL)
            except Empty:
                if await self._manager.is_alive():
                    continue
                problem = "The kernel has ended, and its variables are lost"
                error = {"ename": "DeadKernelError", "evalue": problem, "traceback": []}
                yield {"msg_type": "error", "content": error}
                return
            if message["parent_header"].get("msg_id") != asked:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            has_begun |= message["msg_type"] == "execute_input"
            yield message
        with suppress(Empty):  # No one needs the replies, but they would pile up.
            while await self._client.get_shell_msg(timeout=0):
                pass


def _translate(kind: str, content: Json) -> Json | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        error = {"name": content["ename"], "value": content["evalue"]}
        return {"type": "error", **error, "traceback": "\n".join(content["traceback"])}
    if kind not in ("execute_result", "display_data"):
        return None
    data = content["data"]
    result = {short: data.pop(mime) for mime, short in _FORMATS.items() if mime in data}
    if len(text := result.get("text", "")) > 1 and text[0] == text[-1] in "'\"":
        result["text"] = text[1:-1]  # E2B gives a string without its quotes.
    return {"type": "result", **result, "extra": data, "is_main_result": kind == "execute_result"}
