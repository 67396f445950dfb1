"""Streams to and from the guest's disk, which survive lost connections."""

import os
import sys
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import TypeVar

import anyio
from msgspec import structs

from ...disk.unpack import Destination, Unpacker
from ...wire import frames
from ...wire.base import Call, Empty
from ...wire.errors import GuestError, GuestLost, LimitExceeded, ProtocolError
from ...wire.files import Abort, Changes, Export, Opened, Pack, Read, Unpack, Upload
from ...wire.frames import Frame, Kind
from ...wire.system import Ping
from ...wire.units import format_size
from ..callbacks import call_back
from ..sources import Source
from ..streams import AsyncStream
from ..tasks import helper_tasks, in_thread
from ..transport.link import Link
from ..transport.retries import Exchange, Request
from .expecting import Expectation

T = TypeVar("T")
Progress = Callable[[int], object]

_ABORT_TIMEOUT = 5.0
_PART = frames.MAX_BODY
_WRITE_BATCH = 4 << 20
_MAX_EMPTY = 1000
_MAX_CHANGES = 256 << 20  # Some three million paths.


async def upload(link: Link, call: Upload, source: Source, progress: Progress | None) -> None:
    """Each part is kept until the guest has it, so that even an iterator can be resumed."""
    boot, offset, more = None, 0, True
    link.leases.add(call.id)
    try:
        pieces = await _read_part(source)
        while more:
            more = not source.ended
            part = structs.replace(call, offset=offset, more=more)
            exchange = Exchange(link, part, boot, request=_part_request(part, pieces))
            offset += sum(map(len, pieces))
            try:
                async with _reading_ahead(source) if more else nullcontext(pieces) as pieces:
                    await exchange.result()
                    if progress:
                        await call_back(progress, offset)
            finally:
                boot = exchange.boot
    except BaseException as error:
        if boot and not isinstance(error, GuestLost):
            with anyio.move_on_after(_ABORT_TIMEOUT, shield=True), suppress(GuestError):
                await link.call(Abort(call.id), boot)
        raise
    finally:
        link.leases.discard(call.id)


async def _read_part(source: Source) -> list[memoryview]:
    """A whole part: what an earlier read left over would otherwise take a round trip by itself."""
    pieces, left = [], _PART
    while left and not source.ended:
        pieces.append(await source.read(left))
        left -= len(pieces[-1])
    return pieces


@asynccontextmanager
async def _reading_ahead(source: Source) -> AsyncIterator[list[memoryview]]:
    """Fill the list with the next part while the body runs, so that the guest need not wait."""
    pieces: list[memoryview] = []
    sent, done = anyio.Event(), anyio.Event()

    async def read() -> None:
        try:
            pieces.extend(await _read_part(source))
        except Exception:
            await sent.wait()  # Or the abort could overtake the part that is on its way.
            raise
        done.set()

    async with helper_tasks() as group:
        group.start_soon(read)
        yield pieces
        sent.set()
        await done.wait()


def _part_request(part: Upload, pieces: list[memoryview]) -> Request:
    size = sum(map(len, pieces))
    data: list[bytes | memoryview] = [frames.header(Kind.DATA, size), *pieces] if size else []
    return lambda age: [frames.encode(Kind.CALL, structs.replace(part, age=age)), *data, frames.END]


class Download(AsyncStream[T]):
    """A call that streams. `_handle_frame` advances `call`, so sending it again resumes."""

    def __init__(self, link: Link, call: Call) -> None:
        super().__init__()
        self._exchange = Exchange(link, call)
        self._empty = 0
        self._waiting: anyio.CancelScope | None = None

    async def aclose(self) -> None:
        await super().aclose()
        if self._waiting:
            self._waiting.cancel()
        self._exchange.close()

    async def _fill(self) -> None:
        try:
            with anyio.CancelScope() as self._waiting:
                for frame in await self._exchange.receive():
                    if frame[0] is Kind.REPLY:
                        frames.decode(frame[1], Empty)
                        self._ended = True
                        continue
                    before = len(self._items)
                    self._handle_frame(frame)
                    self._empty = self._empty + 1 if len(self._items) <= before else 0
                    if self._empty > _MAX_EMPTY:
                        raise ProtocolError("the guest keeps sending frames with nothing in them")
        except ProtocolError:
            self._exchange.close()
            raise

    def _handle_frame(self, frame: Frame) -> None:
        raise NotImplementedError


class FileStream(Download[bytes]):
    def __init__(self, link: Link, call: Read) -> None:
        super().__init__(link, call)
        self._call = call
        self.opened: Opened | None = None

    def _handle_frame(self, frame: Frame) -> None:
        kind, body = frame
        call = self._call
        if kind is Kind.EVENT:
            self.opened = frames.decode(body, Opened)
            return
        if kind is not Kind.DATA or not self.opened:
            raise ProtocolError(f"unexpected {kind.name} frame in a file")
        if call.length is not None:
            if len(body) > call.length:
                raise ProtocolError("the guest sent more of a file than was asked for")
            call.length -= len(body)
        call.offset += len(body)
        call.version = self.opened.version
        self._items.extend([body] if body else ())


class _TreeStream(Download[bytes]):
    def __init__(self, link: Link, call: Pack | Export | Changes) -> None:
        super().__init__(link, call)
        self._call = call

    def _handle_frame(self, frame: Frame) -> None:
        kind, body = frame
        if kind is not Kind.DATA:
            raise ProtocolError(f"unexpected {kind.name} frame in a download")
        self._call.offset += len(body)
        self._call.crc = zlib.crc32(body, self._call.crc)
        self._items.extend([body] if body else ())


async def download(
    link: Link,
    call: Pack,
    to: Destination,
    progress: Progress | None,
    max_size: int | None,
    expectation: Expectation,
) -> None:
    # The guest is not trusted with set-id bits, nor to turn the destination into a symlink.
    unpacker = Unpacker(
        to,
        mode_mask=0o777,
        link_at_top=not call.follow,
        max_size=_size_limit(to.path) if max_size is None else max_size,
        counts_holes=max_size is not None,  # They cannot fill the disk.
        screen=expectation,
    )
    batch: list[bytes] = []
    written = 0

    def write(*, last: bool) -> None:
        for piece in batch:
            unpacker.write(piece)
        batch.clear()
        if last:
            unpacker.commit()

    async def flush(*, last: bool) -> int:
        with _local_paths():
            await in_thread(partial(write, last=last))
        if progress:
            await call_back(progress, call.offset)
        return call.offset

    with closing(unpacker):
        async with _TreeStream(link, call) as stream:
            async for piece in stream:
                batch.append(piece)
                if call.offset - written >= _WRITE_BATCH:
                    written = await flush(last=False)
        await flush(last=True)
    with _local_paths():
        expectation.check_complete()


async def export(link: Link, path: os.PathLike[str]) -> None:
    call, room = Export(), _size_limit(os.fsencode(path))
    async with await anyio.open_file(path, "wb") as file, _TreeStream(link, call) as stream:
        async for piece in stream:
            if call.offset > room:
                raise LimitExceeded(
                    f"the export is over {format_size(room)}: that would fill the disk"
                )
            await file.write(piece)


async def changes(link: Link) -> list[bytes]:
    """Each is a letter and a path."""
    data = bytearray()
    async with _TreeStream(link, Changes()) as stream:
        async for piece in stream:
            data += piece
            if len(data) > _MAX_CHANGES:
                raise LimitExceeded(f"the list of changes is over {format_size(_MAX_CHANGES)}")
    return bytes(data).split(b"\0")[:-1]


async def capabilities_now(link: Link) -> list[str]:
    """Asked each time, since a restore may have brought back an older guest."""
    capabilities: list[str] = []

    def request(age: float) -> list[bytes]:
        capabilities[:] = exchange.connection.hello.capabilities
        return [frames.encode(Kind.CALL, Ping())]

    exchange = Exchange(link, Ping(), request=request)
    await exchange.result()
    return capabilities


async def upload_tree(
    link: Link, call: Unpack, pieces: Iterator[bytes], progress: Progress | None
) -> None:
    with _local_paths():
        await upload(link, call, Source(pieces, gather=True), progress)


def _size_limit(path: bytes) -> int:
    """Nine tenths of the free space at `path`, so that a guest cannot fill the host's disk."""
    while True:
        with suppress(OSError):
            status = os.statvfs(path)
            # Some filesystems give no figures.
            return status.f_bavail * status.f_frsize * 9 // 10 if status.f_blocks else sys.maxsize
        path = os.path.dirname(path)


@contextmanager
def _local_paths() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error.filename, bytes):
            error.filename = os.fsdecode(error.filename)
        raise
