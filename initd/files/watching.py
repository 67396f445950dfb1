"""Watching a folder through inotify. All of `Watcher` runs in worker threads."""

import errno
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

from vsock_rpc.disk.staging import TEMPORARY
from vsock_rpc.disk.walk import walk
from vsock_rpc.wire import frames
from vsock_rpc.wire.errors import LimitExceeded
from vsock_rpc.wire.files import Event, Events, Watch
from vsock_rpc.wire.frames import Kind

from ..linux import syscalls
from ..linux.accounts import Account
from .transfers.downloads import Batches

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _UNMOUNT, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x2000, 0x4000, 0x8000
_ONLYDIR, _DONT_FOLLOW, _EXCL_UNLINK, _ISDIR = 1 << 24, 1 << 25, 1 << 26, 1 << 30
_GONE = _DELETE_SELF | _MOVE_SELF | _UNMOUNT
_MASK = _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _GONE
_MASK |= _ONLYDIR | _EXCL_UNLINK

_RECORD = struct.Struct("iIII")
_NAMELESS = re.compile(rb"#\d+")  # What the kernel calls a file that is not linked yet.
_BATCH = 400


class _Record(NamedTuple):
    watch: int
    mask: int
    cookie: int
    name: bytes


class Watcher:
    def __init__(self, fd: int, call: Watch, account: Account) -> None:
        top = account.resolve(call.path)
        self._fd = fd
        self._top = top.rstrip(b"/") or b"/"
        self._recursive = call.recursive
        self._top_watch = syscalls.inotify_add_watch(fd, top, _MASK)
        self._paths = {self._top_watch: self._top}
        # Folders that had moved on by the time we came to watch them. Their move is yet to come.
        self._elusive: set[bytes] = set()
        self.ended = False
        self._rescan()

    def batches(self) -> Batches:
        events = self._events()
        while batch := list(islice(events, _BATCH)):
            yield [frames.encode(Kind.EVENT, Events(batch))]

    def _events(self) -> Iterator[Event]:
        records = self._read()
        if not records:
            return
        if records[-1].mask & _MOVED_FROM:  # Its other half may be a moment behind.
            time.sleep(0.01)
            records += self._read()
        arrivals = {record.cookie: record for record in records if record.mask & _MOVED_TO}
        paired: set[_Record] = set()
        last = None
        for record in records:
            arrival = arrivals.get(record.cookie) if record.mask & _MOVED_FROM else None
            if arrival and arrival.watch in self._paths and record.watch in self._paths:
                paired.add(arrival)
                found = self._moved(record, arrival)
            else:
                found = iter(()) if record in paired else self._translate(record)
            for event in found:
                if event != last and not self.ended:
                    yield (last := event)
                    self.ended = event.kind == "removed" and event.path == self._top

    def _read(self) -> list[_Record]:
        try:
            data = os.read(self._fd, 256 << 10)
        except BlockingIOError:
            return []
        records, position = [], 0
        while position < len(data):
            watch, mask, cookie, length = _RECORD.unpack_from(data, position)
            position += _RECORD.size + length
            name = data[position - length : position].rstrip(b"\0")
            records.append(_Record(watch, mask, cookie, name))
        return records

    def _translate(self, record: _Record) -> Iterator[Event]:
        mask, is_dir = record.mask, bool(record.mask & _ISDIR)
        if mask & _OVERFLOW:
            self._rescan()
            yield Event("overflow", self._top, True)
        elif mask & _GONE and record.watch == self._top_watch:
            yield Event("removed", self._top, True)
        elif mask & _IGNORED:
            self._paths.pop(record.watch, None)
        elif record.name and record.watch in self._paths and not record.name.startswith(TEMPORARY):
            path = self._path(record)
            if mask & (_CREATE | _MOVED_TO):
                yield Event("created", path, is_dir)
                yield from self._add_tree(path) if is_dir else ()
            elif mask & (_DELETE | _MOVED_FROM):
                self._elusive.discard(path)
                if is_dir and mask & _MOVED_FROM:
                    self._forget_tree(path)
                yield Event("removed", path, is_dir)
            elif not _NAMELESS.fullmatch(record.name) or os.path.lexists(path):
                yield Event("changed", path, is_dir)

    def _moved(self, departure: _Record, arrival: _Record) -> Iterator[Event]:
        old, new, is_dir = self._path(departure), self._path(arrival), bool(arrival.mask & _ISDIR)
        if departure.name.startswith(TEMPORARY):  # One of our own replacements.
            yield Event("created" if is_dir else "changed", new, is_dir)
            yield from self._add_tree(new) if is_dir else ()
            return
        yield Event("moved", new, is_dir, old)
        if is_dir:
            for watch, path in self._paths.items():
                if _within(path, old):
                    self._paths[watch] = new + path[len(old) :]
            for path in [path for path in self._elusive if _within(path, old)]:
                self._elusive.remove(path)
                yield from self._add_tree(new + path[len(old) :])

    def _path(self, record: _Record) -> bytes:
        return os.path.join(self._paths[record.watch], record.name)

    def _add_tree(self, folder: bytes) -> Iterator[Event]:
        """Each folder is watched before it is listed, so what is made in it shows either way."""
        if not self._recursive:
            return
        if folder != self._top:
            self._add(folder)
        gone = suppress(FileNotFoundError, NotADirectoryError, PermissionError)
        with gone, closing(walk(folder, strict=False)) as items:
            for _, item in items:
                if is_dir := item.is_dir(follow_symlinks=False):
                    self._add(item.path)
                yield Event("created", item.path, is_dir)

    def _add(self, folder: bytes) -> None:
        try:
            self._paths[syscalls.inotify_add_watch(self._fd, folder, _MASK | _DONT_FOLLOW)] = folder
        except (FileNotFoundError, NotADirectoryError):
            self._elusive.add(folder)
        except PermissionError:
            pass  # The user may not look into it.
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise LimitExceeded("more folders than fs.inotify.max_user_watches allows") from None

    def _rescan(self) -> None:
        self._elusive.clear()
        for _ in self._add_tree(self._top):
            pass

    def _forget_tree(self, folder: bytes) -> None:
        for watch in [watch for watch, path in self._paths.items() if _within(path, folder)]:
            del self._paths[watch]
            with suppress(OSError):
                syscalls.inotify_rm_watch(self._fd, watch)


def _within(path: bytes, folder: bytes) -> bool:
    return path == folder or path.startswith(folder + b"/")
