"""HTTP/1.1, as a client or a server, on h11."""

import http
from contextlib import suppress

import anyio
import h11

from . import messages
from .messages import Broken, End, Event, Headers, Request, Response
from .streams import Connection

_MAX_HEAD = 128 << 10
_WITH_BODY = (b"POST", b"PUT", b"PATCH")
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Http1:
    """A connection. It carries one exchange at a time, so it is also that exchange's `Channel`."""

    def __init__(self, stream: Connection, *, is_client: bool) -> None:
        self.stream = stream
        self._h11 = h11.Connection(h11.CLIENT if is_client else h11.SERVER, _MAX_HEAD)
        self._takes_trailers = False

    async def send(self, event: Event) -> None:
        with self.stream.peer_errors(h11.ProtocolError):
            data = self._h11.send(self._encode(event))
        if data:
            await self.stream.send(data)

    async def receive(self) -> Event:
        with self.stream.peer_errors(h11.ProtocolError):
            if self._h11.their_state not in (h11.IDLE, h11.SEND_RESPONSE, h11.SEND_BODY):
                if not self._h11.trailing_data[0]:
                    self._h11.receive_data(await self._receive_or_raise())
                await anyio.sleep_forever()  # Those bytes belong to the next exchange.
            while (event := self._h11.next_event()) is h11.NEED_DATA:
                data = await self.stream.receive()
                if not data and self._h11.their_state is not h11.SEND_BODY:
                    break
                self._h11.receive_data(data)
        if isinstance(event, h11.Data):
            return bytes(event.data)
        if isinstance(event, h11.EndOfMessage):
            return End(messages.end_to_end(event.headers.raw_items()))
        if isinstance(event, h11.Request):
            return _request(event)
        if isinstance(event, h11.Response | h11.InformationalResponse):
            headers = messages.end_to_end(event.headers.raw_items())
            return Response(event.status_code, headers, event.status_code not in (204, 304))
        if self._h11.trailing_data[0] and self._h11.our_role is h11.CLIENT:
            # It has begun to answer, so the request must not be sent again.
            raise Broken(self.stream.peer, f"{messages.CLOSED} in the middle of its answer")
        raise Broken(self.stream.peer)

    def close(self) -> None:
        """Nothing to do: after an unfinished exchange, `start_next_exchange` refuses reuse."""

    def start_next_exchange(self) -> bool:
        """Prepare the connection for reuse. Returns False if it cannot be reused."""
        with suppress(h11.LocalProtocolError):
            self._h11.start_next_cycle()
            return True
        return False

    def trailing_data(self) -> bytes:
        """After a protocol switch, the bytes that were already received after the head."""
        return self._h11.trailing_data[0]

    async def _receive_or_raise(self) -> bytes:
        if data := await self.stream.receive():
            return data
        raise Broken(self.stream.peer)

    def _encode(self, event: Event) -> h11.Event:
        if isinstance(event, bytes):
            return h11.Data(event)
        if isinstance(event, End):
            return h11.EndOfMessage(headers=event.trailers if self._takes_trailers else [])
        is_sized = messages.get(event.headers, b"content-length") is not None
        unsized = event.has_body and not is_sized
        self._takes_trailers = unsized and self._h11.their_http_version != b"1.0"
        if isinstance(event, Request):
            headers: Headers = [(b"Host", event.host), *event.headers]
            headers += [(b"Transfer-Encoding", b"chunked")] * unsized + _UPGRADE * event.websocket
            if event.method in _WITH_BODY and not unsized and not is_sized:
                headers.append((b"Content-Length", b"0"))
            return h11.Request(method=event.method, target=event.target, headers=headers)
        kind = h11.Response if event.status >= 200 else h11.InformationalResponse
        headers = event.headers + _UPGRADE * (event.status == 101)
        if event.status >= 200 and self._h11.their_state is h11.SEND_BODY:
            headers.append((b"Connection", b"close"))  # The rest of the request may go unread.
        return kind(status_code=event.status, headers=headers, reason=_reason(event.status))


def _request(event: h11.Request) -> Request:
    headers = event.headers.raw_items()
    sized = messages.get(headers, b"content-length") not in (None, b"0")
    return Request(
        event.method,
        event.target,
        messages.get(headers, b"host") or b"",
        messages.end_to_end(headers),
        has_body=sized or messages.get(headers, b"transfer-encoding") is not None,
        websocket=(messages.get(headers, b"upgrade") or b"").lower() == b"websocket",
    )


def _reason(status: int) -> str:
    return next((known.phrase for known in http.HTTPStatus if known == status), "")
