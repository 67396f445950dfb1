"""What a client does in the background for a sandbox's gateway, by calling a user's functions."""

import inspect
from collections.abc import Callable
from typing import Any

import anyio

from ..errors import SandboxError

POLL = 5.0
RETRY = 1.0  # While the sandbox is paused, or its host is out of reach.
ABSENT = (SandboxError, OSError)


async def call(function: Callable[..., object], *arguments: object) -> Any:
    """Run a user's function in a thread, where it may block, and await any awaitable result."""
    # In a list, since trio refuses a coroutine as a thread's result.
    [result] = await anyio.to_thread.run_sync(
        lambda: [function(*arguments)], abandon_on_cancel=True
    )
    return await result if inspect.isawaitable(result) else result
