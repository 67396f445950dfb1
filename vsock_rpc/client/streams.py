"""Iterators over what a guest sends."""

from collections import deque
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class AsyncStream(Generic[T]):
    """A class and not a generator, so that it is safe to cancel, resume or drop at any point."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._ended = False

    async def _fill(self) -> None:
        """Wait for the guest, then add to `_items` or set `_ended`."""
        raise NotImplementedError

    async def aclose(self) -> None:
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
