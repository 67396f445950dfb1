"""Typing text.

For a character that the keyboard lacks, the X server gives a spare key that meaning, and takes the
one that was used longest ago. A program that lags would read its earlier presses by the new
meanings. So text goes in parts that fit the spare keys, each once the program has read the last.
"""

from collections.abc import Iterator, Sequence

from vsock_rpc import AsyncGuest

from ..errors import DesktopError
from . import rfb, session

_SPARE_KEYS = 16  # Of 19.
_MAX_PART = 500
_SHIFT = 0xFFE1


async def type_keysyms(guest: AsyncGuest, keysyms: Sequence[int]) -> None:
    async with rfb.connect(guest) as screen:
        typed = 0
        for part in _parts(keysyms):
            if not await session.catch_up(guest, program=not all(map(_has_key, part))):
                raise DesktopError(f"the focused program hangs, after {typed} typed characters")
            taps = [event for keysym in part for event in _tap([keysym])]
            await screen.send(_lead_in(part) + taps)
            typed += len(part)


async def press(guest: AsyncGuest, combinations: Sequence[Sequence[int]]) -> None:
    async with rfb.connect(guest) as screen:
        for keysyms in combinations:
            await session.catch_up(guest, program=not all(map(_has_key, keysyms)))
            await screen.send(_lead_in(keysyms) + _tap(keysyms))


def down(keysyms: Sequence[int]) -> list[bytes]:
    return [rfb.key(keysym, down=True) for keysym in keysyms]


def up(keysyms: Sequence[int]) -> list[bytes]:
    return [rfb.key(keysym, down=False) for keysym in reversed(keysyms)]


def _tap(keysyms: Sequence[int]) -> list[bytes]:
    return down(keysyms) + up(keysyms)


def _lead_in(keysyms: Sequence[int]) -> list[bytes]:
    """Shift, before a spare key. The X server forgets those at this keyboard's first event."""
    return _tap([_SHIFT]) * (not all(map(_has_key, keysyms[:1])))


def _has_key(keysym: int) -> bool:
    return keysym < 0x7F or keysym >> 8 == 0xFF


def _parts(keysyms: Sequence[int]) -> Iterator[list[int]]:
    part: list[int] = []
    foreign: set[int] = set()
    for keysym in keysyms:
        if len(part) == _MAX_PART or len(foreign) == _SPARE_KEYS:
            yield part
            part, foreign = [], set()
        part.append(keysym)
        if not _has_key(keysym):
            foreign.add(keysym)
    yield part
