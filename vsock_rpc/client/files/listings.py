"""Streams of file descriptions, and of changes to files."""

import os
from dataclasses import dataclass
from typing import Self

import anyio

from ...wire import files as wire
from ...wire import frames
from ...wire.errors import ProtocolError
from ...wire.frames import Frame, Kind
from ..transport.link import Link
from .transfers import Download


@dataclass(frozen=True, slots=True, kw_only=True)
class FileInfo:
    path: str  # Absolute. Bytes that are not UTF-8 are kept as `os.fsdecode` keeps them.
    type: str  # "file", "dir", "symlink", "fifo", "socket", "device" or "other".
    size: int
    mode: int  # The permission bits.
    uid: int
    gid: int
    mtime_ns: int
    atime_ns: int
    target: str | None  # A symlink's text.

    @property
    def name(self) -> str:
        return os.path.basename(self.path.rstrip("/"))


@dataclass(frozen=True, slots=True)
class FileEvent:
    # "created", "changed", "removed" or "moved". After "overflow" or "reconnected", changes may
    # have been missed, so list the folder again.
    kind: str
    path: str
    is_dir: bool = False
    old_path: str | None = None  # For "moved".


def file_info(status: wire.Status) -> FileInfo:
    return FileInfo(
        path=os.fsdecode(status.path),
        type=status.type,
        size=status.size,
        mode=status.mode,
        uid=status.uid,
        gid=status.gid,
        mtime_ns=status.mtime_ns,
        atime_ns=status.atime_ns,
        target=_text(status.target),
    )


class Listing(Download[FileInfo]):
    def __init__(self, link: Link, call: wire.Listing) -> None:
        super().__init__(link, call)
        self._call = call

    def _take(self, frame: Frame) -> None:
        for status in frames.decode(_event_body(frame), wire.Statuses).entries:
            self._call.skip += 1
            self._call.last = status.path
            self._items.append(file_info(status))


class AsyncWatch(Download[FileEvent]):
    """Iterating ends when it is closed, or when the folder itself is removed or moved."""

    def __init__(self, link: Link, call: wire.Watch) -> None:
        super().__init__(link, call)
        self._path = os.fsdecode(call.path)
        self._opened = False

    async def poll(self, timeout: float) -> list[FileEvent]:
        """The events that are there, after waiting up to `timeout` seconds for the first."""
        with anyio.move_on_after(max(timeout, 0.01)):
            while not self._items and not self._ended:
                await self._fill()
        return [self._items.popleft() for _ in range(len(self._items))]

    async def _open(self) -> Self:
        try:
            await self._fill()
        except BaseException:
            self._exchange.close()
            raise
        return self

    def _take(self, frame: Frame) -> None:
        events = frames.decode(_event_body(frame), wire.Events).events
        if not events and self._opened:  # An empty batch says that a watch is in place.
            self._items.append(FileEvent("reconnected", self._path, is_dir=True))
        self._opened = True
        for event in events:
            path = os.fsdecode(event.path)
            self._items.append(FileEvent(event.kind, path, event.is_dir, _text(event.old_path)))


def _event_body(frame: Frame) -> bytes:
    if frame[0] is not Kind.EVENT:
        raise ProtocolError(f"unexpected {frame[0].name} frame among events")
    return frame[1]


def _text(path: bytes | None) -> str | None:
    return None if path is None else os.fsdecode(path)
