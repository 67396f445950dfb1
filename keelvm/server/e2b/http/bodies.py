"""The files in an upload's body, each as a stream."""

import zlib
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from ...errors import ApiError
from .errors import unsupported

MAX_UPLOAD = 16 << 30
_MAX_HEAD = 16 << 10
_PIECE = 1 << 20

Pieces = AsyncIterator[bytes]


async def files(request: Request) -> AsyncIterator[tuple[str | None, Pieces]]:
    """Yield each file's name, if it has one, and its content, which raises if it is truncated."""
    pieces: Pieces = request.stream()
    if (encoding := request.headers.get("content-encoding", "identity")) == "gzip":
        pieces = _gunzip(pieces)
    elif encoding != "identity":
        raise unsupported(f"The encoding {encoding[:40]!r}")
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        yield None, bounded(pieces)
        return
    events = _parse(bounded(pieces), options.get(b"boundary", b""))
    async for head in events:
        if isinstance(head, dict) and head.get(b"name") == b"file":
            yield head.get(b"filename", b"").decode(errors="replace") or None, _content(events)


async def bounded(pieces: Pieces) -> Pieces:
    size = 0
    async for piece in pieces:
        if (size := size + len(piece)) > MAX_UPLOAD:
            raise ApiError(413, f"An upload may have {MAX_UPLOAD >> 30} GiB")
        yield piece


async def _gunzip(pieces: Pieces) -> Pieces:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        async for piece in pieces:
            while data := inflater.decompress(piece, _PIECE):
                yield data
                piece = inflater.unconsumed_tail
            if inflater.unused_data:
                raise zlib.error("something follows its end")
        if not inflater.eof:
            raise zlib.error("it stops short")
    except zlib.error as error:
        raise ApiError(400, f"The body is not gzip: {error}") from None


Event = dict[bytes, bytes] | bytes | None  # A part's disposition, its content, and its end.


async def _content(events: AsyncIterator[Event]) -> Pieces:
    while isinstance(event := await anext(events), bytes):
        yield event


async def _parse(pieces: Pieces, boundary: bytes) -> AsyncIterator[Event]:
    events: list[Event] = []
    name, value, disposition = bytearray(), bytearray(), bytearray()
    ended: list[bool] = []

    def end_header() -> None:
        if name.lower() == b"content-disposition":
            disposition[:] = value
        name[:] = value[:] = b""

    def end_head() -> None:
        events.append(parse_options_header(bytes(disposition))[1])
        disposition.clear()

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_headers_finished": end_head,
                "on_part_data": lambda data, start, end: events.append(bytes(data[start:end])),
                "on_part_end": lambda: events.append(None),
                "on_end": lambda: ended.append(True),
            },
        )
        async for piece in pieces:
            parser.write(piece)
            if len(name) + len(value) > _MAX_HEAD:
                raise FormParserError("a header is too long")
            for event in events:
                yield event
            events.clear()
        if not ended:
            raise FormParserError("it stops short")
    except FormParserError as error:
        raise ApiError(400, f"The body is not multipart: {error}") from None
