"""What all messages share."""

from typing import Annotated

from msgspec import Meta, Struct

VERSION = 1
PORT = 2024

Id = Annotated[str, Meta(min_length=1, max_length=64)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]


class Message(Struct, omit_defaults=True):
    pass


class Hello(Message):
    version: int
    boot: str
    capabilities: list[str]


class Call(Message, tag_field="method"):
    @property
    def method(self) -> str:
        return str(self.__struct_config__.tag)


class Change(Call, kw_only=True):
    """A call that takes effect once, however often it is sent."""

    id: Id
    age: Seconds = 0.0  # Since the first attempt, so the guest can tell if it has forgotten.


class Empty(Message):
    pass


class Offset(Message):
    offset: Count
