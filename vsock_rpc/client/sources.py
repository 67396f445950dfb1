"""Reading content that a caller gives as bytes, text, a file or an iterator."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import IO

import anyio

from ..wire import frames
from ..wire.frames import Kind

Piece = bytes | bytearray | memoryview | str
Content = Piece | IO[bytes] | IO[str] | Iterable[bytes | str] | AsyncIterable[bytes | str]


def as_bytes(piece: Piece) -> memoryview:
    data = piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece
    return memoryview(data).cast("B")


def data_frames(call: bytes, data: bytes | memoryview) -> list[bytes | memoryview]:
    return [call, *((frames.header(Kind.DATA, len(data)), data) if data else ()), frames.END]


class Source:
    """Content to send. With `gather`, a read waits for all that it asks for."""

    def __init__(self, content: Content, *, gather: bool) -> None:
        self._gather = gather
        self._held = memoryview(b"")
        self._async = aiter(content) if isinstance(content, AsyncIterable) else None
        self._next: Callable[[int], Piece | None] = lambda size: None
        self._drained = False
        # A limiter of its own: a source may block for ever, and must not hold up the others.
        self._limiter = anyio.CapacityLimiter(1)
        if isinstance(content, Piece):
            self._held, self._drained = as_bytes(content), True
        elif self._async:
            pass
        elif read := getattr(content, "read1", None) or getattr(content, "read", None):
            self._next = lambda size: read(size) or None
        elif isinstance(content, Iterable):
            pieces = iter(content)
            self._next = lambda size: next(pieces, None)
        else:
            raise TypeError(f"content must be bytes, text, a file or an iterator: {content!r}")

    @property
    def ended(self) -> bool:
        return self._drained and not self._held

    async def read(self, size: int) -> memoryview:
        if not self._held and not self._drained:
            pieces: list[bytes] = []
            if self._async:
                wanted = size
                while wanted > 0:
                    wanted = self._add(pieces, await anext(self._async, None), wanted)
            else:
                await anyio.to_thread.run_sync(
                    self._pull, pieces, size, abandon_on_cancel=True, limiter=self._limiter
                )
            self._held = memoryview(b"".join(pieces))
        data, self._held = self._held[:size], self._held[size:]
        return data

    def _pull(self, pieces: list[bytes], wanted: int) -> None:
        while wanted > 0:
            wanted = self._add(pieces, self._next(wanted), wanted)

    def _add(self, pieces: list[bytes], piece: Piece | None, wanted: int) -> int:
        if piece is None:
            self._drained = True
            return 0
        # Copied, since a producer may fill the same buffer again.
        pieces.append(piece if isinstance(piece, bytes) else bytes(as_bytes(piece)))
        return wanted - len(pieces[-1]) if self._gather else 0
