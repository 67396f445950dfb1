"""Typing text.

For a character that the keyboard lacks, the X server gives a spare key that meaning, and takes the
one that was used longest ago. A program that lags would read its earlier presses by the new
meanings. So text goes in parts that fit the spare keys, each once the program has read the last.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio

from vsock_rpc import AsyncGuest
from vsock_rpc.internal import printable, uninterrupted

from ..errors import DesktopError
from . import rfb, session

_SPARE_KEYS = 16  # Of 19.
_MAX_PART = 500


async def type_keysyms(guest: AsyncGuest, keysyms: Sequence[int]) -> None:
    async with rfb.connect(guest) as screen, AsyncExitStack() as stack:
        typed = 0
        catch_up: Callable[[int], Awaitable[None]] | None = None
        for part in _parts(keysyms):
            if not all(map(_has_key, part)):
                catch_up = catch_up or await stack.enter_async_context(_pinging(guest))
                await catch_up(typed)
            await screen.send(event for keysym in part for event in holding([keysym]))
            typed += len(part)


@asynccontextmanager
async def _pinging(guest: AsyncGuest) -> AsyncIterator[Callable[[int], Awaitable[None]]]:
    """Yields a function that waits for the focused program. It is told how much has been typed."""

    async def catch_up(typed: int) -> None:
        reason = "the program does not answer"
        with anyio.move_on_after(session.TIMEOUT):
            with suppress(BrokenPipeError):
                await job.stdin.write("\n")
            if await anext(answers, None) is not None:
                return
            reason = printable((await job.wait()).stderr.strip().rpartition("\n")[2][:200])
        raise DesktopError(f"typing has stopped after {typed} characters: {reason}")

    command = ["/usr/bin/python3", "-c", Path(__file__).with_name("ping.py").read_text()]
    job = await guest.spawn(command, stdin=True, text=True, user=session.USER, env=session.ENV)
    try:
        async with job.lines() as answers:
            yield catch_up
    finally:
        await uninterrupted(job.kill)


def holding(keysyms: Sequence[int], events: Sequence[bytes] = ()) -> list[bytes]:
    """The events, with these keys down."""
    down = [rfb.key(keysym, down=True) for keysym in keysyms]
    return [*down, *events, *(rfb.key(keysym, down=False) for keysym in reversed(keysyms))]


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
