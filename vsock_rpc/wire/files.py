"""Messages about files."""

from typing import Annotated

from msgspec import Meta

from .base import Call, Count, Id, Message, Seconds

Mode = Annotated[int, Meta(ge=0, le=0o7777)]


class Read(Call, tag="read"):
    path: bytes
    user: str | None = None
    offset: Count = 0
    length: Count | None = None
    version: str | None = None  # To resume: what `Opened` said.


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


class Write(Upload, tag="write"):
    mode: Mode | None = None
    chown: str | None = None
    append: bool = False
    parents: bool = True


class Abort(Call, tag="abort"):
    id: Id
