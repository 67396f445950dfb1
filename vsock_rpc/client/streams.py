"""Iterators over what a guest sends."""

from collections import deque
from typing import Generic, Self, TypeVar

T = TypeVar("T")


# Not a generator, which could not be resumed after a cancel, or dropped safely.
class AsyncStream(Generic[T]):
    """An iterator over what the guest sends. It resumes by itself after a lost connection.

    Errors are raised by the iteration, and not by the call that made the stream. Cancelling a
    step loses nothing. If you stop early, use `async with` or `aclose` to free the connection.
    """

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._ended = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'ended' if self._ended else 'open'}>"

    async def _fill(self) -> None:
        """Wait for the guest, then add to `_items` or set `_ended`."""
        raise NotImplementedError

    async def aclose(self) -> None:
        """Stop reading, and free the connection."""
        self._ended = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._ended:
                raise StopAsyncIteration
            await self._fill()
        return self._items.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
