"""A client of VNC's protocol, RFB 3.8 (RFC 6143), with raw pixels and no password.

The server is the guest's, so each size that it gives is checked. Each action has a connection of
its own, so no state has to outlast a fork.
"""

import struct
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

from vsock_rpc import AsyncGuest, AsyncTunnel

from ..errors import DesktopError
from . import session

PIXEL_ORDER = "BGRX"
MAX_SIDE = 8192

_VERSION = b"RFB 003.008\n"
_NO_PASSWORD = _SHARED = b"\1"
_SET_PIXEL_FORMAT = struct.pack(">B3xBBBBHHHBBB3x", 0, 32, 24, 0, 1, 255, 255, 255, 16, 8, 0)
_SET_RAW_ENCODING = struct.pack(">BxHi", 2, 1, 0)
_UPDATE, _BELL, _CUT_TEXT = 0, 2, 3
_MAX_TEXT = 1 << 20


class Area(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def pointer(x: int, y: int, buttons: int = 0) -> bytes:
    """`buttons` has a bit for each that is down."""
    return struct.pack(">BBHH", 5, buttons, x, y)


def key(keysym: int, *, down: bool) -> bytes:
    return struct.pack(">BBxxI", 4, down, keysym)


class Screen:
    """When its connection ends, the server lets go of the keys and buttons that it holds."""

    def __init__(self, tunnel: AsyncTunnel) -> None:
        self._tunnel = tunnel
        self.whole = Area(0, 0, 0, 0)

    async def greet(self) -> None:
        # Our answers never vary, so they go out at once.
        hello = _VERSION + _NO_PASSWORD + _SHARED + _SET_PIXEL_FORMAT + _SET_RAW_ENCODING
        await self._tunnel.send(hello)
        version, methods = await self._unpack(">12sB")
        await self._read(methods)
        _check(version == _VERSION and methods > 0, "it does not speak RFB 3.8")
        _check(await self._unpack(">I") == (0,), "it has refused the connection")
        width, height, name = await self._unpack(">HH16xI")
        _check(0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE, f"its size is {width} by {height}")
        await self._skip_text(name)
        self.whole = Area(0, 0, width, height)

    async def send(self, events: Iterable[bytes]) -> None:
        """Returns once the server has taken them, which its answer to a later request shows."""
        await self.request(Area(0, 0, 1, 1), before=b"".join(events))
        await self.next_update()

    async def request(self, area: Area, *, changes: bool = False, before: bytes = b"") -> None:
        """Ask for an area's pixels or, with `changes`, for those that change from now on."""
        await self._tunnel.send(before + struct.pack(">BBHHHH", 3, changes, *area))

    async def next_update(self) -> list[tuple[Area, bytes]]:
        while (kind := (await self._read(1))[0]) != _UPDATE:
            _check(kind in (_BELL, _CUT_TEXT), f"it has sent a message of type {kind}")
            if kind == _CUT_TEXT:
                await self._skip_text(*await self._unpack(">3xI"))
        parts, pixels_left = [], 2 * self.whole.width * self.whole.height
        for _ in range(*await self._unpack(">xH")):
            *numbers, encoding = await self._unpack(">HHHHi")
            x, y, width, height = area = Area(*numbers)
            pixels_left -= width * height
            is_inside = x + width <= self.whole.width and y + height <= self.whole.height
            _check(not encoding and is_inside and pixels_left >= 0, "its picture is malformed")
            parts.append((area, await self._read(4 * width * height)))
        return parts

    async def _skip_text(self, size: int) -> None:
        _check(size <= _MAX_TEXT, f"it has announced a text of {size} bytes")
        await self._read(size)

    async def _unpack(self, form: str) -> tuple:  # type: ignore[type-arg]
        return struct.unpack(form, await self._read(struct.calcsize(form)))

    async def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            if not (piece := await self._tunnel.receive(size)):
                raise ConnectionResetError("the desktop's VNC server has closed the connection")
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)


@asynccontextmanager
async def connect(guest: AsyncGuest) -> AsyncIterator[Screen]:
    """Connect for one action, so that no state has to outlast a fork, a restore or a pause."""
    async with await session.open_vnc(guest) as tunnel:
        await (screen := Screen(tunnel)).greet()
        yield screen


def _check(is_right: bool, problem: str) -> None:
    if not is_right:
        raise DesktopError(f"the desktop's VNC server cannot be used: {problem}")
