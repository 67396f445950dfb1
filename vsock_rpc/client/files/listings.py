"""Streams of file descriptions, and of changes to files."""

import os
from dataclasses import dataclass
from typing import Literal, Self, cast

import anyio

from ...wire import files as wire
from ...wire import frames
from ...wire.errors import ProtocolError
from ...wire.frames import Frame, Kind
from ..transport.link import Link
from .transfers import Download

FileType = Literal["file", "dir", "symlink", "fifo", "socket", "device", "other"]
EventKind = Literal["created", "changed", "removed", "moved", "overflow", "reconnected"]


@dataclass(frozen=True, slots=True, kw_only=True)
class FileInfo:
    """A file, folder or link in the guest, as `stat`, `list` and `glob` describe it."""

    path: str  # Absolute. Bytes that are not UTF-8 are kept as `os.fsdecode` keeps them.
    type: FileType
    size: int
    mode: int  # The permission bits.
    uid: int
    gid: int
    mtime_ns: int
    atime_ns: int
    target: str | None  # A symlink's text.

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return os.path.basename(self.path.rstrip("/"))


@dataclass(frozen=True, slots=True)
class FileEvent:
    """A change in a watched folder.

    After "overflow" or "reconnected", changes may have been missed, so list the folder again.
    """

    kind: EventKind
    path: str
    is_dir: bool = False
    old_path: str | None = None  # For "moved".


def file_info(status: wire.Status) -> FileInfo:
    return FileInfo(
        path=os.fsdecode(status.path),
        type=cast(FileType, status.type),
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

    def _handle_frame(self, frame: Frame) -> None:
        for status in frames.decode(_event_body(frame), wire.Statuses).entries:
            self._call.skip += 1
            self._call.last = status.path
            self._items.append(file_info(status))


class AsyncWatch(Download[FileEvent]):
    """The changes in a folder, made by `files.watch`. Iterate to wait for each, or `poll`.

    Iteration ends when the watch is closed, or when the folder itself is removed or moved.
    """

    def __init__(self, link: Link, call: wire.Watch) -> None:
        super().__init__(link, call)
        self._path = os.fsdecode(call.path)
        self._opened = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._path!r}>"

    async def poll(self, timeout: float) -> list[FileEvent]:
        """Return the events that have arrived, after waiting up to `timeout` seconds for one.

        The list is empty if none came. Cancelling this loses nothing.
        """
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

    def _handle_frame(self, frame: Frame) -> None:
        events = frames.decode(_event_body(frame), wire.Events).events
        if not events and self._opened:  # An empty batch says that a watch is in place.
            self._items.append(FileEvent("reconnected", self._path, is_dir=True))
        self._opened = True
        for event in events:
            kind, path = cast(EventKind, event.kind), os.fsdecode(event.path)
            self._items.append(FileEvent(kind, path, event.is_dir, _text(event.old_path)))


def _event_body(frame: Frame) -> bytes:
    if frame[0] is not Kind.EVENT:
        raise ProtocolError(f"unexpected {frame[0].name} frame among events")
    return frame[1]


def _text(path: bytes | None) -> str | None:
    return None if path is None else os.fsdecode(path)
