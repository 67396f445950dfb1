"""Letting small writes accumulate, since a pass of the event loop costs far more than a line."""

import math
import time

import trio

_SMALL_OUTPUT = 4000
_DELAY = 0.01
_AFTER_INPUT = 0.1  # For so long, output may be an answer that someone waits for.


class Batching:
    """One for all jobs, since a shell takes input in one job and answers through another."""

    def __init__(self) -> None:
        self._last_input = -math.inf

    def note_input(self) -> None:
        self._last_input = time.monotonic()

    async def after_output(self, size: int) -> None:
        if size < _SMALL_OUTPUT and time.monotonic() - self._last_input > _AFTER_INPUT:
            await trio.sleep(_DELAY)
