"""HTTP/2, as a client or a server, on h2. Each stream has its own back-pressure."""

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

from vsock_rpc.internal import helper_tasks

from . import messages
from .messages import Broken, End, Event, Headers, Request, Response
from .streams import Secure

MAX_STREAMS = 128
_WINDOW = {True: 1 << 20, False: 256 << 10}  # For each stream, of an upstream and of the guest.
_BACKLOG = 256 << 10


class _Graceful(H2ConnectionStateMachine):
    """After a GOAWAY, h2 would refuse the rest of the streams that are under way."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        return [] if input_ is ConnectionInputs.RECV_GOAWAY else super().process_input(input_)


class _Signal:
    def __init__(self) -> None:
        self._event = anyio.Event()

    async def wait(self) -> None:
        await self._event.wait()

    def send(self) -> None:
        self._event.set()
        self._event = anyio.Event()


class Http2:
    """A server is given `on_request`, which must not block."""

    def __init__(self, stream: Secure, on_request: Callable[["Stream"], object] | None) -> None:
        self.stream = stream
        self.h2 = H2Connection(H2Configuration(client_side=not on_request))
        self.h2.state_machine = _Graceful()
        self.streams: dict[int, Stream] = {}
        self.failure: str | None = None
        self.roomier = _Signal()
        self.settled = anyio.Event()  # The peer's limits are known.
        self._on_request = on_request
        self._leaving = False
        self._backlog = bytearray()
        self._written = _Signal()
        self.h2.initiate_connection()
        settings = {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW[not on_request]}
        settings |= {SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS, SettingCodes.ENABLE_PUSH: 0}
        self.h2.update_settings(dict(settings.items()))
        self.h2.increment_flow_control_window(1 << 30)  # So no stalled stream holds up another.

    @property
    def has_room(self) -> bool:
        limit = min(self.h2.remote_settings.max_concurrent_streams, MAX_STREAMS)
        return not self.failure and not self._leaving and len(self.streams) < limit

    @property
    def is_backed_up(self) -> bool:
        return len(self._backlog) > _BACKLOG

    def open(self) -> "Stream":
        """Its request must be sent before another stream is opened."""
        with self.stream.blamed(H2Error):
            return Stream(self, self.h2.get_next_available_stream_id())

    def flush(self) -> None:
        """One task does all writing, so a stream that is cancelled cannot cut a frame."""
        self._backlog += self.h2.data_to_send()
        self._written.send()

    async def run(self) -> None:
        try:
            self.flush()
            async with helper_tasks() as group:
                group.start_soon(self._write)
                await self._read()
        except Broken as error:
            self.failure = error.problem
        finally:
            self.failure = self.failure or messages.CLOSED
            self.settled.set()
            for stream in self.streams.values():
                stream.fail(self.failure)

    async def _write(self) -> None:
        while True:
            while not self._backlog:
                await self._written.wait()
            await self.stream.send(data := bytes(self._backlog))
            del self._backlog[: len(data)]
            self.roomier.send()

    async def _read(self) -> None:
        while data := await self.stream.receive():
            with self.stream.blamed(H2Error, ValueError):
                for event in self.h2.receive_data(data):
                    self._take(event)
            self.flush()
            while len(self._backlog) > 4 * _BACKLOG:  # It pings, and does not read.
                await self.roomier.wait()

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived) and self._on_request:
            self._on_request(Stream(self, event.stream_id))
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.settled.set()
            self.roomier.send()
        elif isinstance(event, events.ConnectionTerminated):
            self._leaving = True
            for number, stream in self.streams.items():
                if event.error_code or (
                    not self._on_request and number > (event.last_stream_id or 0)
                ):
                    stream.fail("is closing the connection")
        elif found := self.streams.get(getattr(event, "stream_id", 0)):
            found.take(event)


class Stream:
    """A `Channel`. What it holds is bounded by the window, which opens only as that is read."""

    def __init__(self, connection: Http2, number: int) -> None:
        self._connection = connection
        self._h2 = connection.h2
        self._number = number
        self._heads: deque[Event] = deque(maxlen=8)  # A flood of 1xx loses its oldest.
        self._body = bytearray()
        self._unacknowledged = 0
        self._trailers: Headers = []
        self._has_ended = self._end_due = self._sent_end = False
        self._failure: str | None = None
        self._changed = _Signal()
        self.wanted = anyio.CancelScope()  # Cancelled once the stream has failed.
        connection.streams[number] = self

    def take(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._body += event.data
            self._unacknowledged += event.flow_controlled_length
        elif isinstance(event, _HEADS):
            self._heads.append(_head(list(event.headers), not getattr(event, "stream_ended", None)))
        elif isinstance(event, events.TrailersReceived):
            self._trailers = messages.end_to_end(event.headers)
        elif isinstance(event, events.StreamEnded):
            self._has_ended = self._end_due = True
        elif isinstance(event, events.StreamReset):
            self.fail("reset the stream")
        self._changed.send()

    def fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.wanted.cancel()
        self._changed.send()
        self._connection.roomier.send()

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
        with self._connection.stream.blamed(H2Error):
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
        with suppress(H2Error, KeyError):  # It has ended both ways.
            code = ErrorCodes.NO_ERROR if answered else ErrorCodes.CANCEL
            self._h2.reset_stream(self._number, code)
        self._connection.flush()

    async def _send_data(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            self._check()
            window = self._h2.local_flow_control_window(self._number)
            if window <= 0 or self._connection.is_backed_up:
                await self._connection.roomier.wait()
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
            raise Broken(self._connection.stream.peer, self._failure)


_HEADS = events.RequestReceived | events.ResponseReceived | events.InformationalResponseReceived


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
