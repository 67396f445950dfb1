"""Messages about tunnels. None of them names a host address: only the host knows those."""

from typing import Annotated

from msgspec import Meta

from .base import Call, Change, Id, Message

Port = Annotated[int, Meta(ge=0, le=0xFFFF)]


class Connect(Call, tag="connect"):
    """To a TCP port on the guest's loopback or, with `path`, to a Unix socket."""

    port: Port = 0
    path: bytes | None = None


class Listen(Change, tag="listen"):
    owner: Id
    port: Port = 0


class Listening(Message):
    port: Port


class Accept(Call, tag="accept"):
    listener: Id


class Unlisten(Call, tag="unlisten"):
    listener: Id
