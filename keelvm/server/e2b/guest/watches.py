"""Watching a folder, as a stream or by polls."""

import os
import posixpath
from contextlib import suppress
from typing import Self

import anyio

from vsock_rpc import FileEvent

from ...errors import ApiError
from ..http.web import Json, Message
from .files import ROOT, Files, text

MAX_WATCHES = 128
_MAX_POLLED = 10_000
_POLL = 0.2  # Seconds to wait, since the event for a very recent change may still be in transit.


class WatchDir(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class Watch:
    def __init__(self, files: Files, call: WatchDir) -> None:
        self._files = files
        self._call = call
        self._top = files.resolve(call.path)
        self._poll_lock = anyio.Lock()
        self._found: list[Json] = []

    async def open(self) -> Self:
        self.events = await self._files.guest.watch(
            self._top, recursive=self._call.recursive, user=ROOT
        )
        return self

    async def poll(self) -> list[Json]:
        async with self._poll_lock:
            wait = _POLL
            # What was found before an error is kept for the next poll.
            while len(self._found) < _MAX_POLLED and (batch := await self.events.poll(wait)):
                for event in batch:
                    self._found += await self.translate(event)
                wait /= 2  # So that a folder that changes constantly cannot block the call.
            found, self._found = self._found, []
        return found

    async def translate(self, event: FileEvent) -> list[Json]:
        if event.kind == "overflow":
            raise ApiError(500, "Changes came faster than they were read: watch the folder again")
        # A file that we write appears whole, with no event for its owner or its content.
        is_upload = event.kind == "created" and text(event.path) in self._files.uploads
        created = ["CREATE", *["CHMOD"] * is_upload, *["WRITE"] * (not event.is_dir)]
        changes = {
            "created": [(kind, event.path) for kind in created],
            "changed": [("WRITE", event.path)],
            "removed": [("REMOVE", event.path)],
            "moved": [("RENAME", event.old_path or event.path), ("CREATE", event.path)],
        }
        return [await self._describe(*change) for change in changes.get(event.kind, ())]

    async def _describe(self, kind: str, path: str) -> Json:
        entry = None
        if self._call.include_entry and kind in ("CREATE", "CHMOD", "WRITE"):
            with suppress(OSError, ApiError):  # It has gone again.
                entry = await self._files.entry(path)
        name = text(posixpath.relpath("/" + path.lstrip("/"), self._top))
        return {"name": name, "type": f"EVENT_TYPE_{kind}", "entry": entry}


class Watches:
    """A sandbox's polled watches. Their events queue in the guest, which limits the queue."""

    def __init__(self) -> None:
        self._open: dict[str, Watch] = {}

    async def add(self, watch: Watch) -> str:
        if len(self._open) >= MAX_WATCHES:
            await self.remove(next(iter(self._open)))  # Clients can exit and leave watches behind.
        self._open[name := os.urandom(8).hex()] = await watch.open()
        return name

    def get(self, name: str) -> Watch:
        if name not in self._open:
            raise ApiError(404, f"There is no watcher {name!r}")
        self._open[name] = watch = self._open.pop(name)  # The last is the most recently used.
        return watch

    async def remove(self, name: str) -> None:
        watch = self.get(name)
        del self._open[name]
        await watch.events.aclose()
