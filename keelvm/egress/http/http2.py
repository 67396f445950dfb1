"""HTTP/2, as a client or a server, on h2. Each stream has its own back-pressure."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio
from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes
from hpack import Decoder, HeaderTuple

from vsock_rpc.internal import helper_tasks

from . import messages
from .messages import Broken, End, Event, Headers, Request, Resendable, Response
from .streams import Connection

MAX_STREAMS = 128
_WINDOW = {True: 1 << 20, False: 256 << 10}  # Per stream. The key is whether we are the client.
_BACKLOG = 256 << 10
_CLOSING = "is closing the connection"
# A field's name and value, with a NUL between them.
_FIELD = re.compile(
    rb":status\0[1-9]\d\d"
    rb"|content-length\0\d{1,19}"
    rb"|(?!content-length\0)[-!#$%&'*+.^`|~\w]+\0[^\0\r\n]*"
)
_MALFORMED = HeaderTuple(b":malformed", b"")


class _IgnoreGoaway(H2ConnectionStateMachine):
    """Lets streams in progress finish after a GOAWAY. h2 itself would refuse their frames."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        return [] if input_ is ConnectionInputs.RECV_GOAWAY else super().process_input(input_)


class _ResponseDecoder(Decoder):
    """Trims each field, and marks a bad one. For either, h2 itself would end the connection."""

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        fields = [(name.lower(), value.strip(b" \t")) for name, value in super().decode(data, raw)]
        lengths = {value for name, value in fields if name == b"content-length"}
        if len(lengths) > 1 or not all(_FIELD.fullmatch(b"\0".join(field)) for field in fields):
            return [_MALFORMED]
        return [HeaderTuple(*field) for field in fields]


class _Signal:
    """Wakes those who are waiting. It is sent for each frame, so it is cheap if no one is."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def send(self) -> None:
        if self._event:
            self._event.set()
            self._event = None


class Http2:
    """A connection: a server's if `on_request` is given, which must not block, else a client's."""

    def __init__(self, stream: Connection, on_request: Callable[["Stream"], object] | None) -> None:
        self.stream = stream
        is_client = not on_request
        self.h2 = H2Connection(H2Configuration(is_client, validate_inbound_headers=not is_client))
        if is_client:
            self.h2.decoder = _ResponseDecoder(self.h2.decoder.max_header_list_size)
        self.h2.state_machine = _IgnoreGoaway()
        self.streams: dict[int, Stream] = {}
        self.failure: str | None = None
        self.send_capacity = _Signal()  # Wakes senders when there may be room to send more.
        self.settings_received = anyio.Event()  # The peer's limits are known.
        self._on_request = on_request
        self._got_goaway = False
        self._backlog = bytearray()
        self._written = _Signal()
        self._scope = anyio.CancelScope()
        self.h2.initiate_connection()
        settings = {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW[is_client]}
        settings |= {SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS, SettingCodes.ENABLE_PUSH: 0}
        self.h2.update_settings(dict(settings.items()))
        self.h2.increment_flow_control_window(1 << 30)  # So no stalled stream holds up another.

    @property
    def has_room(self) -> bool:
        limit = min(self.h2.remote_settings.max_concurrent_streams, MAX_STREAMS)
        return not self.failure and not self._got_goaway and len(self.streams) < limit

    @property
    def is_backed_up(self) -> bool:
        return len(self._backlog) > _BACKLOG

    def open(self) -> "Stream":
        """Open a stream. Send its request before opening another, or both get the same id."""
        if self._got_goaway:
            raise Resendable(self.stream.peer, _CLOSING)
        if self.failure:
            raise Broken(self.stream.peer, self.failure)
        with self.stream.peer_errors(H2Error):
            return Stream(self, self.h2.get_next_available_stream_id())

    def close(self) -> None:
        """End `run`."""
        self._scope.cancel()

    def flush(self) -> None:
        """One task does all writing, so a stream that is cancelled cannot cut a frame."""
        self._backlog += self.h2.data_to_send()
        self._written.send()

    async def run(self) -> None:
        try:
            self.flush()
            with self._scope:
                async with helper_tasks() as group:
                    group.start_soon(self._write)
                    await self._read()
        except Broken as error:
            self.failure = error.problem
        finally:
            self.failure = self.failure or messages.CLOSED
            self.settings_received.set()
            for stream in self.streams.values():
                stream.fail(self.failure)

    async def _write(self) -> None:
        while True:
            while not self._backlog:
                await self._written.wait()
            await self.stream.send(data := bytes(self._backlog))
            del self._backlog[: len(data)]
            self.send_capacity.send()

    async def _read(self) -> None:
        while data := await self.stream.receive():
            with self.stream.peer_errors(H2Error, ValueError):
                for event in self.h2.receive_data(data):
                    self._dispatch(event)
            self.flush()
            while len(self._backlog) > 4 * _BACKLOG:  # The peer sends pings but reads no replies.
                await self.send_capacity.wait()

    def _dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived) and self._on_request:
            self._on_request(Stream(self, event.stream_id))
        if isinstance(event, _MORE_ROOM):
            self.settings_received.set()
            self.send_capacity.send()
        elif isinstance(event, events.ConnectionTerminated):
            self._got_goaway = True
            for number, stream in self.streams.items():
                if not self._on_request and number > (event.last_stream_id or 0):
                    stream.fail(_CLOSING, Resendable)  # RFC 9113, section 8.7.
                elif event.error_code:
                    stream.fail(_CLOSING)
        elif found := self.streams.get(getattr(event, "stream_id", 0)):
            found.handle_event(event)


class Stream:
    """A `Channel`. Its buffer is bounded: the flow-control window reopens only as data is read."""

    def __init__(self, connection: Http2, number: int) -> None:
        self._connection = connection
        self._h2 = connection.h2
        self._number = number
        self._heads: deque[Event] = deque(maxlen=8)  # A flood of 1xx responses drops the oldest.
        self._body = bytearray()
        self._unacknowledged = 0
        self._trailers: Headers = []
        self._has_ended = self._end_due = self._sent_end = False
        self._failure: tuple[type[Broken], str] | None = None
        self._changed = _Signal()
        self.cancel_scope = anyio.CancelScope()  # Cancelled once the stream has failed.
        connection.streams[number] = self

    def handle_event(self, event: events.Event) -> None:
        if self._failure:
            self._unacknowledged += getattr(event, "flow_controlled_length", 0)
        elif isinstance(event, events.DataReceived):
            self._body += event.data
            self._unacknowledged += event.flow_controlled_length
        elif _is_malformed(event):
            self.fail("sent a malformed header")
        elif isinstance(event, _HEADS):
            self._heads.append(_head(list(event.headers), not getattr(event, "stream_ended", None)))
        elif isinstance(event, events.TrailersReceived):
            self._trailers = messages.end_to_end(event.headers)
        elif isinstance(event, events.StreamEnded):
            self._has_ended = self._end_due = True
        elif isinstance(event, events.StreamReset):
            is_refused = event.error_code == ErrorCodes.REFUSED_STREAM
            self.fail("reset the stream", Resendable if is_refused else Broken)
        self._changed.send()

    def fail(self, reason: str, kind: type[Broken] = Broken) -> None:
        self._failure = self._failure or (kind, reason)
        self.cancel_scope.cancel()
        self._changed.send()
        self._connection.send_capacity.send()

    async def receive(self) -> Event:
        while not (self._heads or self._body or self._end_due):
            self._check()
            await self._changed.wait()
        if self._heads:
            return self._heads.popleft()
        if data := bytes(self._body):
            self._body.clear()
            self._acknowledge()
            return data
        self._end_due = False
        return End(self._trailers)

    async def send(self, event: Event) -> None:
        self._check()
        with self._connection.stream.peer_errors(H2Error):
            if isinstance(event, bytes):
                await self._send_data(event)
            elif not isinstance(event, End):
                self._sent_end = not event.has_body
                self._h2.send_headers(self._number, _fields(event), end_stream=self._sent_end)
            elif not self._sent_end:
                self._sent_end = True
                if event.trailers:
                    self._h2.send_headers(self._number, event.trailers, end_stream=True)
                else:
                    self._h2.end_stream(self._number)
        self._connection.flush()

    async def drain(self) -> None:
        while not self._has_ended:
            await self.receive()

    def close(self) -> None:
        del self._connection.streams[self._number]
        self._acknowledge()
        answered = self._sent_end and not self._h2.config.client_side
        with suppress(H2Error, KeyError):  # Both directions may have ended already.
            code = ErrorCodes.NO_ERROR if answered else ErrorCodes.CANCEL
            self._h2.reset_stream(self._number, code)
        self._connection.flush()

    async def _send_data(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            self._check()
            window = self._h2.local_flow_control_window(self._number)
            if window <= 0 or self._connection.is_backed_up:
                await self._connection.send_capacity.wait()
                continue
            piece = left[: min(window, self._h2.max_outbound_frame_size)]
            self._h2.send_data(self._number, bytes(piece))
            self._connection.flush()
            left = left[len(piece) :]

    def _acknowledge(self) -> None:
        count, self._unacknowledged = self._unacknowledged, 0
        if count and not self._connection.failure:
            self._h2.acknowledge_received_data(count, self._number)
            self._connection.flush()

    def _check(self) -> None:
        if self._failure:
            kind, reason = self._failure
            raise kind(self._connection.stream.peer, reason)


_MORE_ROOM = events.WindowUpdated | events.RemoteSettingsChanged
_HEADS = events.RequestReceived | events.ResponseReceived | events.InformationalResponseReceived


def _is_malformed(event: events.Event) -> bool:
    if isinstance(event, events.ResponseReceived):
        return not messages.get(list(event.headers), b":status")
    return isinstance(event, events.TrailersReceived) and _MALFORMED in event.headers


def _head(fields: Headers, has_body: bool) -> Request | Response:
    def get(name: bytes) -> bytes:
        return messages.get(fields, name) or b""

    headers = messages.end_to_end(fields)
    if status := get(b":status"):
        return Response(int(status), headers, has_body)
    host = get(b":authority") or get(b"host")
    return Request(get(b":method"), get(b":path"), host, headers, has_body)


def _fields(head: Request | Response) -> Headers:
    if isinstance(head, Response):
        return [(b":status", b"%d" % head.status), *head.headers]
    own = {b":method": head.method, b":scheme": b"https", b":authority": head.host}
    return [*own.items(), (b":path", head.target), *head.headers]
