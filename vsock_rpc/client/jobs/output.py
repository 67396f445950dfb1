"""Reading a job's output exactly once, as chunks or as lines.

- Stdout and stderr share one log in the guest, so one offset says how much has been received.
  After a lost connection, reading resumes there. A start is sent again only until its pid comes.
- The owner of a foreground job acknowledges that offset before it reads on. The guest keeps all
  that is not acknowledged, so the owner misses nothing. Other readers are told of each gap.
- Each frame goes both to the iterator's queue and to the capture that becomes the `Result`, so
  `wait` and an iterator take nothing from each other. One task reads at a time.
"""

from collections.abc import Callable, Sequence

import anyio
from msgspec import structs

from ...wire import frames
from ...wire.base import Offset
from ...wire.errors import ProtocolError
from ...wire.frames import Frame, Kind
from ...wire.jobs import Finished, Outcome, Output, Progress, Start
from ..streams import AsyncStream
from ..transport.link import Link
from ..transport.retries import Exchange, repeated
from .results import Capture, Chunk, StreamName

MAX_LINE = 1 << 20
# How far `wait` may run ahead of an iterator before the iterator starts to miss output.
MAX_BACKLOG = 16 << 20

_STREAMS: dict[Kind, StreamName] = {Kind.DATA: "stdout", Kind.STDERR: "stderr"}


class Chunks(AsyncStream[Chunk]):
    """A job's output. With `start`, the same call first starts the job."""

    def __init__(
        self,
        link: Link,
        call: Output,
        *,
        max_output: int | None,
        boot: str | None = None,
        start: Start | None = None,
    ) -> None:
        super().__init__()
        self.cursor = _Cursor(call, start)
        self.exchange = Exchange(link, start or call, boot, request=self.cursor.request)
        self.captured = {name: Capture(max_output) for name in _STREAMS.values()}
        self.outcome: Outcome | None = None
        self.on_end: Callable[[], object] = lambda: None
        self.missed = 0
        self._gap = 0
        self._reads = 0
        self._acked = call.offset
        self._unacked = 0  # What that output costs the guest to keep.
        self.slack = 0  # How much of it needs no ACK yet.
        self._lock = anyio.Lock(fast_acquire=True)

    async def aclose(self) -> None:
        """Free the connection. The job's output can still be read later."""
        if not self._lock.locked():
            self.exchange.close()

    async def wait_for_pid(self) -> int:
        while self.cursor.pid is None:
            await self._fill()
            if self.cursor.pid is None and (self._items or self._ended):
                raise ProtocolError("a job's output came before its pid")
        return self.cursor.pid

    async def wait_for_end(self) -> None:
        backlog = 0
        while not self._ended:
            offset = self.cursor.offset
            await self._fill()
            backlog += self.cursor.offset - offset + 1024
            if backlog > MAX_BACKLOG // 4:
                backlog = 0
                self._trim()

    async def _fill(self) -> None:
        reads = self._reads
        async with self._lock:
            # Another task may have just read all that there is.
            if self._ended or self._reads != reads:
                return
            ack = b""
            # An ACK wakes the guest, so none is sent in the middle of a frame.
            due = self._acked < self.cursor.offset and not self.exchange.mid_frame
            if self.cursor.call.owner and due and self._unacked >= self.slack:
                self._acked, self._unacked = self.cursor.offset, 0
                ack = frames.encode(Kind.ACK, Offset(self._acked))
            for frame in await self.exchange.receive(ack):
                self._handle_frame(frame)
            self._reads += 1

    def _handle_frame(self, frame: Frame) -> None:
        kind, body = frame
        cursor = self.cursor
        if stream := _STREAMS.get(kind):
            cursor.offset += len(body)
            self._unacked += len(body) + 128
            self.captured[stream].add(body)
            self._items.append(Chunk(stream, body, self._gap))
            self._gap = 0
        elif kind is Kind.EVENT:
            event = frames.decode(body, Progress)
            cursor.pid = cursor.pid if event.pid is None else event.pid
            gap = max(0, (event.offset or 0) - cursor.offset)
            cursor.offset += gap
            self._gap += gap
            self.missed += gap
        elif kind is Kind.REPLY:
            self.outcome = frames.decode(body, Finished).outcome
            if self.outcome is None and cursor.call.follow:
                raise ProtocolError("the output ended with no outcome")
            self._ended = True
            self.on_end()
        else:
            raise ProtocolError(f"{kind.name} frame in a job's output")

    def _trim(self) -> None:
        excess = sum(len(chunk.data) + 100 for chunk in list(self._items)) - MAX_BACKLOG
        dropped = 0
        while excess > 0 and len(self._items) > 1:
            chunk = self._items.popleft()
            excess -= len(chunk.data) + 100
            dropped += len(chunk.data) + chunk.missed
        if dropped:
            chunk = self._items.popleft()
            self._items.appendleft(chunk._replace(missed=chunk.missed + dropped))


class _Cursor:
    """The read position. It is separate from `Chunks` to avoid a reference cycle.

    So a dropped job is freed, and released in the guest, at once.
    """

    def __init__(self, call: Output, start: Start | None) -> None:
        self.call = call
        self.offset = call.offset
        self.pid: int | None = None
        self._start = start

    def request(self, age: float) -> Sequence[bytes | memoryview]:
        if self._start and self.pid is None:
            return repeated(self._start)(age)
        return repeated(structs.replace(self.call, offset=self.offset))(age)


class Lines(AsyncStream[str]):
    """Both streams' lines, as they complete. One stream never breaks into the other's line."""

    def __init__(self, chunks: Chunks) -> None:
        super().__init__()
        self._chunks = chunks
        self._partial = {name: bytearray() for name in _STREAMS.values()}

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def _fill(self) -> None:
        chunk = await anext(self._chunks, None)
        if chunk is None or chunk.missed:
            self._flush()
        if chunk is None:
            self._ended = True
            return
        partial = self._partial[chunk.stream]
        partial += chunk.data
        if b"\n" in chunk.data:
            whole, _, self._partial[chunk.stream] = partial.rpartition(b"\n")
            lines = whole.decode(errors="replace").split("\n")
            self._items.extend(line.removesuffix("\r") for line in lines)
        elif len(partial) >= MAX_LINE:
            self._flush()

    def _flush(self) -> None:
        for partial in self._partial.values():
            if partial:
                self._items.append(partial.decode(errors="replace"))
                partial.clear()
