"""Streams to and from the guest's disk, which survive lost connections."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio
from msgspec import structs

from ..wire import frames
from ..wire.base import Call, Empty
from ..wire.errors import GuestError, GuestLost, ProtocolError
from ..wire.files import Abort, Opened, Read, Upload
from ..wire.frames import Frame, Kind
from .exchange import Exchange, Request, plain
from .link import Link
from .portal import call_back
from .sources import Source, data_frames
from .streams import AsyncStream

T = TypeVar("T")
Progress = Callable[[int], object]

_ABORT_TIMEOUT = 5.0


async def upload(link: Link, call: Upload, source: Source, progress: Progress | None) -> None:
    """Each part is kept until the guest has it, so that even an iterator can be resumed."""
    boot, offset = None, 0
    link.claims.add(call.id)
    try:
        while True:
            data = await source.read(frames.MAX_BODY)
            part = structs.replace(call, offset=offset, more=not source.ended)
            exchange = Exchange(link, link.streams, _part_request(part, data), boot)
            try:
                await exchange.result(Empty)
            finally:
                boot = exchange.boot
            offset += len(data)
            if progress:
                await call_back(progress, offset)
            if source.ended:
                return
    except BaseException as error:
        if boot and not isinstance(error, GuestLost):
            with anyio.move_on_after(_ABORT_TIMEOUT, shield=True), suppress(GuestError):
                await link.call(Abort(call.id), Empty, boot)
        raise
    finally:
        link.claims.discard(call.id)


def _part_request(part: Upload, data: memoryview) -> Request:
    return lambda age: data_frames(frames.encode(Kind.CALL, structs.replace(part, age=age)), data)


class Download(AsyncStream[T]):
    """A call that streams. `_take` moves `call` on, so that sending it again resumes."""

    def __init__(self, link: Link, call: Call) -> None:
        super().__init__()
        self._exchange = Exchange(link, link.streams, plain(call))

    async def aclose(self) -> None:
        await super().aclose()
        self._exchange.close()

    async def _fill(self) -> None:
        try:
            for frame in await self._exchange.receive():
                if frame[0] is Kind.REPLY:
                    self._ended = True
                else:
                    self._take(frame)
        except ProtocolError:
            self._exchange.close()
            raise

    def _take(self, frame: Frame) -> None:
        raise NotImplementedError


class FileStream(Download[bytes]):
    def __init__(self, link: Link, call: Read) -> None:
        super().__init__(link, call)
        self._call = call
        self.opened: Opened | None = None

    def _take(self, frame: Frame) -> None:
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
        self._items.append(body)
