"""Messages about files."""

from typing import Annotated

from msgspec import Meta

from .base import Call, Change, Count, Id, Message, Seconds

Mode = Annotated[int, Meta(ge=0, le=0o7777)]


class Read(Call, tag="read"):
    path: bytes
    user: str | None = None
    offset: Count = 0
    length: Count | None = None
    version: str | None = None  # To resume: what `Opened` said.

    streams = True


class Opened(Message):
    size: Count
    mode: Mode
    version: str


class Upload(Call, kw_only=True):
    """One part of a stream to the guest. All parts repeat the same id and arguments."""

    id: Id
    owner: Id
    path: bytes
    age: Seconds = 0.0
    offset: Count = 0
    more: bool = False
    user: str | None = None
    sync: bool = True

    streams = True


class Write(Upload, tag="write"):
    mode: Mode | None = None
    chown: str | None = None
    append: bool = False
    parents: bool = True


class Abort(Call, tag="abort"):
    id: Id


class Entry(Message):
    """One item of a folder stream. Its name is one path component, so it cannot escape."""

    depth: Count  # 0 for the first entry, which is the source itself.
    name: bytes
    type: str
    mode: Mode = 0
    mtime_ns: int = 0
    target: bytes = b""  # A symlink's text, or a hard link's path from the top.
    size: Count = 0  # Of a hole, which is a part of the file before it.


class Pack(Call, tag="pack"):
    path: bytes
    user: str | None = None
    exclude: list[bytes] = []
    follow: bool = True
    offset: Count = 0  # To resume: the bytes received, and their CRC-32.
    crc: Count = 0
    holes: bool = False  # The client knows that type of entry.

    streams = True


class Export(Call, tag="export"):
    offset: Count = 0  # As for `Pack`.
    crc: Count = 0

    streams = True


class Changes(Call, tag="changes"):
    """Its data is A, C or D and then a path and a NUL, for each that differs from the image."""

    offset: Count = 0  # As for `Pack`.
    crc: Count = 0

    streams = True


class Unpack(Upload, tag="unpack"):
    chown: str | None = None
    name: bytes = b""  # The source's, for when `path` is a folder to put it in.
    into: bool = False
    parents: bool = True


class Status(Message):
    path: bytes
    type: str
    size: int
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    atime_ns: int
    target: bytes | None = None


class Stat(Call, tag="stat"):
    path: bytes
    user: str | None = None
    follow: bool = True

    reply_type = Status


class Listing(Call, kw_only=True):
    path: bytes
    user: str | None = None
    skip: Count = 0  # To resume: the entries received, and the path of the last.
    last: bytes = b""

    streams = True


class List(Listing, tag="list"):
    depth: Annotated[int, Meta(ge=1)] | None = 1


class Glob(Listing, tag="glob"):
    pass


class Statuses(Message):
    entries: list[Status]


class PathChange(Change, kw_only=True):
    path: bytes
    user: str | None = None


class Mkdir(PathChange, tag="mkdir"):
    mode: Mode | None = None
    parents: bool = True
    exist_ok: bool = True


class Remove(PathChange, tag="remove"):
    recursive: bool = False
    missing_ok: bool = False


class Rename(PathChange, tag="rename"):
    to: bytes


class Copy(PathChange, tag="copy"):
    to: bytes


class Symlink(PathChange, tag="symlink"):
    target: bytes


class SetAttributes(PathChange, tag="set_attributes"):
    chown: str | None = None
    mode: Mode | None = None
    atime_ns: int | None = None
    mtime_ns: int | None = None
    xattrs: dict[bytes, bytes | None] = {}  # None removes one.


class Xattrs(Message):
    xattrs: dict[bytes, bytes]


class GetXattrs(Call, tag="xattrs"):
    path: bytes
    user: str | None = None

    reply_type = Xattrs


class Watch(Call, tag="watch"):
    path: bytes
    user: str | None = None
    recursive: bool = True

    streams = True
    waits = True


class Event(Message):
    kind: str
    path: bytes
    is_dir: bool = False
    old_path: bytes | None = None


class Events(Message):
    events: list[Event]
