"""What stands between an upstream's response and the guest."""

import zlib
from collections.abc import Callable, Iterator

from ..http import messages
from ..http.messages import Broken, End, Headers, Request, Response
from .masking import Mask, MaskedStream
from .ranges import Cut, Range

_PIECE = 256 << 10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_OF_THE_BODY = (b"content-length", b"content-md5", b"content-digest")


class Filter:
    """The filter for an exchange with a host that has no secret. It changes nothing."""

    def request(self, request: Request) -> Request:
        return request

    def head(self, head: Response) -> Response:
        return head

    def body(self, piece: bytes) -> Iterator[bytes]:
        yield piece

    def end(self, end: End) -> End:
        return end

    def frames(self, data: bytes) -> bytes:
        """The next bytes of a WebSocket."""
        return data

    def text(self, text: str) -> str:
        return text


class SecretFilter(Filter):
    """For one exchange with a secret's host, which may return what an earlier request gave it.

    It raises `Broken` for a response that it cannot see into, and calls `on_echo` at the first
    thing that it stars out.
    """

    def __init__(self, host: str, mask: Mask, on_echo: Callable[[], None]) -> None:
        self._host = host
        self._mask = mask
        self._on_echo: Callable[[], None] | None = on_echo
        self._stream = MaskedStream(mask)
        self._range: Range | None = None
        self._cut: Cut | None = None
        self._is_compressed = False
        self._inflater: zlib._Decompress | None = None
        self._position = 0  # In the body.
        self._frame_head = b""
        self._frame_left = 0

    def request(self, request: Request) -> Request:
        unwanted = [b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"]
        added = [(b"accept-encoding", b"identity")]
        asked = [value for name, value in request.headers if name.lower() == b"range"]
        if b"bytes" in b"".join(asked).lower():
            unwanted.append(b"range")  # A server may answer several ranges with the whole.
            self._range = Range.parse(b",".join(asked))
            added += [(b"range", self._range.widened())] if self._range else []
        return request._replace(headers=_without(request.headers, *unwanted) + added)

    def head(self, head: Response) -> Response:
        headers, encoding = head.headers, _encoding(head.headers, b"content-encoding")
        self._is_compressed = encoding in (b"gzip", b"x-gzip", b"deflate") and head.status != 206
        if self._is_compressed:
            headers = _without(headers, b"content-encoding", *_OF_THE_BODY)
        elif encoding or any(
            _encoding(headers, n) for n in (b"grpc-encoding", b"sec-websocket-extensions")
        ):
            raise Broken(self._host, "has compressed its answer unasked, which could hide a secret")
        if self._range and head.status == 206:
            if not (cut := self._range.cut_from(messages.get(headers, b"content-range") or b"")):
                raise Broken(self._host, "has not said which range it sends")
            self._cut, head = cut, head._replace(status=206 if cut.length else 416)
            own = {b"content-range": cut.content_range, b"content-length": b"%d" % cut.length}
            headers = [*_without(headers, *own, *_OF_THE_BODY), *own.items()]
        return head._replace(headers=self._hide_in(headers))

    def body(self, piece: bytes) -> Iterator[bytes]:
        for plain in self._inflated(piece) if self._is_compressed else [piece]:
            hidden = self._noted(plain, self._stream.hide(plain))
            if cut := self._cut:
                start = cut.skip - self._position
                hidden = hidden[max(start, 0) : max(start + cut.length, 0)]
            self._position += len(plain)
            yield hidden

    def end(self, end: End) -> End:
        if self._inflater and not self._inflater.eof:
            raise Broken(self._host, "has cut its compressed answer short")
        return End(self._hide_in(end.trailers))

    def frames(self, data: bytes) -> bytes:
        """Only payloads are masked, and as one stream, so a secret may span frames."""
        out, at = bytearray(), 0
        while at < len(data):
            if payload := data[at : at + self._frame_left]:
                out += self._noted(payload, self._stream.hide(payload))
                self._frame_left -= len(payload)
            else:
                out += (payload := data[at : at + 1])
                self._add_to_frame_head(payload)
            at += len(payload)
        return bytes(out)

    def text(self, text: str) -> str:
        return self._mask.hide(text.encode(errors="replace")).decode()

    def _add_to_frame_head(self, byte: bytes) -> None:
        head = self._frame_head = self._frame_head + byte
        if len(head) < 2:
            return
        if head[0] & 0x70 or head[1] & 0x80:
            raise Broken(self._host, "has sent a WebSocket frame that is compressed or masked")
        if len(head) == {126: 4, 127: 10}.get(head[1], 2):
            self._frame_head, self._frame_left = b"", int.from_bytes(head[2:] or head[1:])

    def _inflated(self, data: bytes) -> Iterator[bytes]:
        is_full = False
        while data or is_full:
            if not self._inflater or self._inflater.eof:  # gzip may have several members.
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                plain = self._inflater.decompress(data, _PIECE)
            except zlib.error:
                raise Broken(self._host, "has sent a damaged compressed answer") from None
            inflater = self._inflater
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            is_full = len(plain) == _PIECE and not inflater.eof
            yield plain

    def _hide_in(self, headers: Headers) -> Headers:
        def hide(data: bytes) -> bytes:
            return self._noted(data, self._mask.hide(data))

        return [(hide(name), hide(value)) for name, value in headers]

    def _noted(self, data: bytes, hidden: bytes) -> bytes:
        if hidden != data and (on_echo := self._on_echo):
            self._on_echo = None
            on_echo()
        return hidden


def _without(headers: Headers, *names: bytes) -> Headers:
    return [pair for pair in headers if pair[0].lower() not in names]


def _encoding(headers: Headers, wanted: bytes) -> bytes:
    values = (value.lower() for name, value in headers if name.lower() == wanted)
    return b",".join(value for value in values if value != b"identity")
