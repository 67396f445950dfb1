"""Messages about tunnels. None of them names a host address: only the host knows those."""

from typing import Annotated

from msgspec import Meta

from .base import Call, Change, Id, Message

Port = Annotated[int, Meta(ge=0, le=0xFFFF)]

EGRESS = "egress"  # The listener that `Egress` opens.


class Connect(Call, tag="connect"):
    """To a TCP port on the guest's loopback or, with `path`, to a Unix socket."""

    port: Port = 0
    path: bytes | None = None

    streams = True


class Listening(Message):
    port: Port


class Listen(Change, tag="listen"):
    owner: Id
    port: Port = 0

    reply_type = Listening


class Accept(Call, tag="accept"):
    listener: Id

    streams = True
    waits = True


class Unlisten(Call, tag="unlisten"):
    listener: Id


class Egress(Call, tag="egress"):
    """Route the guest's connections to port 443 of these names to the host."""

    names: list[str] = []
    env: dict[bytes, bytes] = {}
    ca: bytes = b""  # PEM.


def matches(pattern: str, name: str) -> bool:
    """`*.example.com` stands for names at any depth below that one, and `*` for all."""
    return name.endswith(pattern[1:]) if pattern.startswith("*") else name == pattern
