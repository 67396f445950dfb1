"""What all messages share."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

VERSION = 1
PORT = 2024

Id = Annotated[str, Meta(min_length=1, max_length=64)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]


class Message(Struct, omit_defaults=True):
    pass


class Empty(Message):
    pass


class Hello(Message):
    version: int
    boot: str
    capabilities: list[str]


class Call(Message, tag_field="method"):
    """A request to the guest. Its class says how it is answered; none of that is sent."""

    reply_type: ClassVar[type[Message]] = Empty  # What the REPLY frame holds.

    @property
    def waits(self) -> bool:
        """Whether it may take any time, because it depends on a job, a peer or a watch."""
        return False

    @property
    def streams(self) -> bool:
        """Whether data or events pass, in either direction, between the call and its reply."""
        return False

    @property
    def method(self) -> str:
        return str(self.__struct_config__.tag)


class Change(Call, kw_only=True):
    """A call that takes effect once, however often it is sent."""

    id: Id
    age: Seconds = 0.0  # Since the first attempt, so the guest can tell if it has forgotten.


class Offset(Message):
    offset: Count
