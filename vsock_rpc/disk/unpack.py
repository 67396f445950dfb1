"""Writing out a folder stream, which may be hostile.

Below the destination nothing is opened by path. Each name is one step from a folder that we
hold open, and no symlink is followed, so nothing can land outside.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from ..wire import frames
from ..wire.errors import LimitExceeded, ProtocolError
from ..wire.files import Entry
from ..wire.frames import FrameReader, Kind
from ..wire.units import format_size
from .pack import MAX_DEPTH
from .staging import StagedFile, make_parents, place, write_all

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PATH = getattr(os, "O_PATH", os.O_RDONLY)  # Only Linux has it.
_ENTRY_COST = 4096


class Destination(NamedTuple):
    path: bytes
    name: bytes  # The source's. A file goes under it into a folder that is at `path`.
    into: bool = False  # So does a folder. Without this, the two folders merge.
    parents: bool = True


class _Folder(NamedTuple):
    fd: int
    name: bytes
    made: Entry | None  # A folder that was there before keeps its own mode.
    is_fresh: bool = False  # It was made now or, if it is the top one, was empty.


class Screen:
    """Says what of a stream may be written. This one lets everything through."""

    def check_top(self, top: Entry) -> None:
        """Gets the first entry before anything is changed, and may raise."""

    def admits(self, entry: Entry, folder: int, path: bytes, *, is_fresh: bool) -> bool:
        """Whether to write the entry into `folder`. If not, all below it is left out too."""
        return True


class Unpacker:
    """Each file appears whole or not at all. At the end, `sync` gets the top folder.

    For a source that is not trusted, `link_at_top` says whether the first entry may be a symlink.
    `max_size` counts a hole as data if `counts_holes` is set.
    """

    def __init__(
        self,
        to: Destination,
        *,
        mode_mask: int,
        link_at_top: bool | None = None,
        max_size: int | None = None,
        sync: Callable[[int], None] | None = None,
        counts_holes: bool = True,
        screen: Screen | None = None,
        owner: tuple[int, int] | None = None,
    ) -> None:
        self._owner = owner  # Of all that it makes.
        self._screen = screen or Screen()
        self._left_out: int | None = None  # The depth of the entry that is being passed over.
        self._counts_holes = counts_holes
        self._sync = sync
        self._max_size = max_size
        self._size = 0
        self._to = to
        self._mode_mask = mode_mask
        self._link_at_top = link_at_top
        self._reader = FrameReader()
        self._stack: list[_Folder] = []  # The first holds the top entry.
        self._entry: Entry | None = None
        self._file: StagedFile | None = None
        self._ended = False
        self._now = time.time_ns()

    def write(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while frame := self._reader.next_view():
                kind, body = frame
                if kind is Kind.DATA and (self._file or self._left_out is not None):
                    self._charge(len(body) or _ENTRY_COST)
                    if self._file:
                        write_all(self._file.fd, body)
                elif kind is Kind.EVENT and not self._ended:
                    self._add(frames.decode(body, Entry))
                elif kind is Kind.END and self._stack and not self._ended:
                    self._ended = True
                else:
                    raise ProtocolError(f"unexpected {kind.name} frame in a folder stream")
        except OSError as error:
            raise self._named(error) from None

    def commit(self) -> None:
        if not self._ended or not self._reader.at_boundary:
            raise ProtocolError("a folder stream stops short")
        try:
            if self._sync and self._file and len(self._stack) == 1:
                os.fsync(self._file.fd)  # Before it replaces anything.
            self._close_down_to(2)
            top = os.dup(self._stack[-1].fd)
            try:
                self._close_down_to(1)
                if self._sync:
                    self._sync(top)
            finally:
                os.close(top)
        except OSError as error:
            raise self._named(error) from None

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
        while self._stack:
            os.close(self._stack.pop().fd)

    def _charge(self, cost: int) -> None:
        self._size += cost
        if self._max_size is not None and self._size > self._max_size:
            path = os.fsdecode(self._to.path)
            raise LimitExceeded(f"{path} would be over its limit of {format_size(self._max_size)}")

    def _named(self, error: OSError) -> OSError:
        if self._stack and self._entry:
            names = [folder.name for folder in self._stack[: self._entry.depth + 1]]
            error.filename, error.filename2 = os.path.join(*names, self._entry.name), None
        return error

    def _add(self, entry: Entry) -> None:
        if self._left_out is not None and (entry.depth > self._left_out or entry.type == "hole"):
            self._charge(_ENTRY_COST)
            return
        self._left_out = None
        if entry.type == "hole":
            self._add_hole(entry.size)
            return
        if not self._stack and entry.depth == 0:
            self._screen.check_top(entry)
            self._open_destination(entry)
        elif 0 < entry.depth < len(self._stack) and entry.depth <= MAX_DEPTH:
            _check_name(entry.name)
            self._charge(_ENTRY_COST)
            self._close_down_to(entry.depth + 1)
        else:
            raise ProtocolError(f"a folder stream has an entry at depth {entry.depth}")
        if b"\0" in entry.target or not -(1 << 63) <= entry.mtime_ns < 1 << 63:
            raise ProtocolError("a folder stream has a malformed entry")
        self._entry = entry
        folder, is_fresh = self._stack[-1].fd, self._stack[-1].is_fresh
        path = b"/".join([*(above.name for above in self._stack[1:]), entry.name])
        if not self._screen.admits(entry, folder, path, is_fresh=is_fresh):
            self._left_out = entry.depth
        elif entry.type == "file":
            self._file = StagedFile(folder, 0o600)
        elif entry.type == "dir":
            self._enter(entry, folder)
        elif entry.type == "hardlink" and entry.depth:
            self._link(entry, folder)
        elif entry.type in ("symlink", "fifo"):
            create = partial(os.symlink, entry.target, dir_fd=folder)
            if entry.type == "fifo":
                create = partial(os.mkfifo, mode=entry.mode & 0o777, dir_fd=folder)
            place(create, entry.name, folder)
            if self._owner:
                os.chown(entry.name, *self._owner, dir_fd=folder, follow_symlinks=False)
            os.utime(entry.name, ns=self._times(entry), dir_fd=folder, follow_symlinks=False)
        else:
            raise ProtocolError(f"a folder stream has an entry of type {entry.type[:32]!r}")

    def _add_hole(self, size: int) -> None:
        if not self._file or size >= 1 << 62:
            raise ProtocolError("a folder stream has a malformed hole")
        self._charge(max(size, _ENTRY_COST) if self._counts_holes else _ENTRY_COST)
        os.ftruncate(self._file.fd, os.lseek(self._file.fd, size, os.SEEK_CUR))

    def _open_destination(self, entry: Entry) -> None:
        to = self._to
        if entry.type == "symlink" and self._link_at_top is False:
            raise ProtocolError("a folder stream is a symlink, which was to be followed")
        if to.path.endswith(b"/") and to.parents:
            make_parents(to.path + b".")
        # A link at the destination may be one that an earlier stream like this has put there.
        keep_link = self._link_at_top and os.path.islink(to.path)
        if not keep_link and os.path.isdir(to.path) and (to.into or entry.type != "dir"):
            _check_name(to.name)
            folder, entry.name = to.path, to.name
        else:
            if to.path.endswith(b"/") and entry.type != "dir":
                os.stat(to.path)  # It should be a folder, and this says why it is not.
            if to.parents:
                make_parents(to.path)
            # The caller named this path, so here alone symlinks are followed.
            folder, entry.name = os.path.split(to.path if keep_link else os.path.realpath(to.path))
            entry.name = entry.name or b"."
        self._stack.append(_Folder(os.open(folder, _PATH | os.O_DIRECTORY), folder, None))

    def _enter(self, entry: Entry, folder: int) -> None:
        made = None
        with suppress(FileExistsError):
            os.mkdir(entry.name, entry.mode & 0o777 | 0o700, dir_fd=folder)
            made = entry
        self._stack.append(
            _Folder(fd := os.open(entry.name, _FOLDER, dir_fd=folder), entry.name, made)
        )
        if made or not (entry.depth or os.listdir(fd)):
            self._stack[-1] = self._stack[-1]._replace(is_fresh=True)

    def _link(self, entry: Entry, folder: int) -> None:
        *steps, name = map(_check_name, entry.target.split(b"/", MAX_DEPTH))
        with ExitStack() as opened:
            source = self._stack[1].fd
            for step in steps:
                source = os.open(step, _FOLDER, dir_fd=source)
                opened.callback(os.close, source)
            # A second name for a symlink would start its way from another folder.
            if not stat.S_ISREG(os.lstat(name, dir_fd=source).st_mode):
                raise ProtocolError("a folder stream has a hard link to what is no file")
            link = partial(
                os.link, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False
            )
            place(link, entry.name, folder)

    def _close_down_to(self, length: int) -> None:
        if self._file and self._entry:
            self._set_attributes(self._file.fd, self._entry)
            self._file.publish(self._entry.name)
            self._file.close()
            self._file = None
        while len(self._stack) > length:
            if made := self._stack[-1].made:  # Last, since filling it takes write access.
                self._set_attributes(self._stack[-1].fd, made)
            os.close(self._stack.pop().fd)

    def _set_attributes(self, fd: int, entry: Entry) -> None:
        if self._owner:
            os.fchown(fd, *self._owner)  # First, since it clears the set-id bits.
        os.fchmod(fd, entry.mode & self._mode_mask)
        os.utime(fd, ns=self._times(entry))

    def _times(self, entry: Entry) -> tuple[int, int]:
        return self._now, entry.mtime_ns


def _check_name(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise ProtocolError(f"a folder stream has the name {name[:64]!r}")
    return name
