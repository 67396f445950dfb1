"""Framing: a 4-byte big-endian length of all that follows, a kind byte, and a body."""

import struct
from collections import deque
from enum import IntEnum
from typing import TypeVar

import msgspec

from .errors import LimitExceeded, ProtocolError

T = TypeVar("T")

MAX_BODY = 4 << 20
_HEADER = struct.Struct(">IB")


class Kind(IntEnum):
    HELLO = 1
    CALL = 2
    REPLY = 3
    ERROR = 4
    EVENT = 5
    DATA = 6
    STDERR = 7
    END = 8
    ACK = 9


Frame = tuple[Kind, bytes]

RAW = frozenset({Kind.DATA, Kind.STDERR})
_KINDS = {int(kind): kind for kind in Kind}


def header(kind: Kind, size: int) -> bytes:
    if size > MAX_BODY:
        raise LimitExceeded(f"a message of {size} bytes is over the limit of {MAX_BODY}")
    return _HEADER.pack(size + 1, kind)


END = header(Kind.END, 0)


def encode(kind: Kind, message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return header(kind, len(body)) + body


def decode(body: bytes | memoryview, expected: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(body, type=expected)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"garbled message: {error}") from None


def consume(parts: list[bytes | memoryview], count: int) -> None:
    """Drop from `parts` the `count` bytes that a send has taken."""
    while parts and count >= len(parts[0]):
        count -= len(parts.pop(0))
    if count:
        parts[0] = memoryview(parts[0])[count:]


class FrameReader:
    """Bytes in, frames out.

    The boundaries of raw frames mean nothing, so their bodies come out in pieces as they
    arrive, and bulk data is never gathered here.
    """

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._skip = 0  # Bytes already taken from the first piece.
        self._size = 0
        self._kind: Kind | None = None  # Set between a header and the end of its body.
        self._left = 0

    @property
    def at_boundary(self) -> bool:
        return self._kind is None and not self._size

    @property
    def promised(self) -> int:
        """How many more bytes the current frame is sure to bring."""
        return max(0, self._left - self._size)

    def feed(self, data: bytes) -> None:
        if data:
            self._pieces.append(data)
            self._size += len(data)

    def next(self) -> Frame | None:
        """The next frame, or None until more is fed. A bad header raises `ProtocolError`."""
        if not (ready := self._advance()):
            return None
        return ready[0], self._take(ready[1])

    def next_view(self) -> tuple[Kind, bytes | memoryview] | None:
        """The same, but a raw body is not copied out of what was fed."""
        if not (ready := self._advance()):
            return None
        kind, count = ready
        if kind in RAW and count:
            return kind, memoryview(self._pieces[0])[self._step(count)]
        return kind, self._take(count)

    def _advance(self) -> tuple[Kind, int] | None:
        """The kind and size of a body that is here. The caller must take it."""
        if self._kind is None:
            if self._size < _HEADER.size:
                return None
            self._kind, self._left = _parse_header(self._take(_HEADER.size))
        kind, count = self._kind, self._left
        if kind in RAW and count and self._size:
            count = min(count, len(self._pieces[0]) - self._skip)
        if self._size < count:
            return None
        self._left -= count
        if not self._left:
            self._kind = None
        return kind, count

    def _take(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(self._pieces[0][self._step(count)])
            count -= len(parts[-1])
        return b"".join(parts)

    def _step(self, most: int) -> slice:
        """Pass over some of the first piece, and return where in it that was."""
        start, length = self._skip, len(self._pieces[0])
        self._skip = stop = min(start + most, length)
        self._size -= stop - start
        if stop == length:
            self._pieces.popleft()
            self._skip = 0
        return slice(start, stop)


def _parse_header(data: bytes) -> tuple[Kind, int]:
    length, number = _HEADER.unpack(data)
    if not 1 <= length <= MAX_BODY + 1:
        raise ProtocolError(f"frame length {length} is outside 1 to {MAX_BODY + 1}")
    if number not in _KINDS:
        raise ProtocolError(f"unknown frame kind {number}")
    return _KINDS[number], length - 1
