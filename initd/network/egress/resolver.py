"""Answering DNS queries with addresses that lead to the gateway. /etc/hosts has no wildcards."""

import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

A, AAAA = b"\0\1\0\1", b"\0\x1c\0\1"  # A question's type and class.

_HEADER = struct.Struct(">HHHHHH")
_RESPONSE, _OPCODE, _RECURSE, _CAN_RECURSE = 0x8000, 0x7800, 0x100, 0x80
_REFUSED = 5
_LONGEST_NAME = 253
_RECORD = b"\xc0\x0c" + A + struct.pack(">IH", 0, 4)  # Never to be cached.


class Question(NamedTuple):
    name: str
    kind: bytes
    encoded: bytes


def parse(query: bytes) -> Question | None:
    """None for what is no plain query."""
    if len(query) < _HEADER.size:
        return None
    _, flags, questions, *_ = _HEADER.unpack_from(query)
    labels, at = [], _HEADER.size
    while at < len(query) and 0 < (size := query[at]) < 64:
        labels.append(query[at + 1 : at + 1 + size])
        at += 1 + size
    if flags & (_RESPONSE | _OPCODE) or questions != 1 or at + 5 > len(query) or query[at]:
        return None
    if len(name := b".".join(labels).lower().decode("latin-1")) > _LONGEST_NAME:
        return None
    return Question(name, query[at + 1 : at + 5], query[_HEADER.size : at + 5])


def answer(
    query: bytes, address_of: Callable[[str], str], is_ours: Callable[[str], bool]
) -> bytes | None:
    """None for what is no plain query. A refusal sends the asker on to its next resolver."""
    if not (question := parse(query)):
        return None
    number, flags, *_ = _HEADER.unpack_from(query)
    ours = is_ours(question.name)
    found = ours and question.kind == A
    flags = _RESPONSE | _CAN_RECURSE | flags & _RECURSE | (0 if ours else _REFUSED)
    record = _RECORD + socket.inet_aton(address_of(question.name)) if found else b""
    return _HEADER.pack(number, flags, 1, found, 0, 0) + question.encoded + record
