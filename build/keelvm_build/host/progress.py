"""Saying how far a long step has come."""

import logging
import time
from typing import Self

log = logging.getLogger("keelvm")

_INTERVAL = 2.0


class Progress:
    """Whole lines, so that a log reads as well as a terminal. A short step says nothing."""

    def __init__(self, step: str, total: int) -> None:
        self._step = step
        self._total = total
        self._done = 0
        self._due = time.monotonic() + _INTERVAL
        self._spoke = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *exc_info: object) -> None:
        if self._spoke and not failure:
            self._say()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() >= self._due:
            self._due, self._spoke = time.monotonic() + _INTERVAL, True
            self._say()

    def _say(self) -> None:
        log.warning("%s: %d of %d MiB", self._step, self._done >> 20, self._total >> 20)
