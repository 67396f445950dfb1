"""Answering DNS queries with the gateway's address, since /etc/hosts has no wildcards."""

import socket
import struct
from collections.abc import Callable

_HEADER = struct.Struct(">HHHHHH")
_RESPONSE, _OPCODE, _RECURSE, _CAN_RECURSE = 0x8000, 0x7800, 0x100, 0x80
_REFUSED = 5
_ADDRESS_QUESTION = b"\0\1\0\1"
_RECORD = b"\xc0\x0c" + _ADDRESS_QUESTION + struct.pack(">IH", 0, 4)  # Never to be cached.


def answer(query: bytes, address: str, is_ours: Callable[[str], bool]) -> bytes | None:
    """None for what is no plain query. A refusal sends the asker on to its next resolver."""
    if len(query) < _HEADER.size:
        return None
    number, flags, questions, *_ = _HEADER.unpack_from(query)
    labels, at = [], _HEADER.size
    while at < len(query) and 0 < (size := query[at]) < 64:
        labels.append(query[at + 1 : at + 1 + size])
        at += 1 + size
    if flags & (_RESPONSE | _OPCODE) or questions != 1 or at + 5 > len(query) or query[at]:
        return None
    question = query[_HEADER.size : at + 5]
    ours = is_ours(b".".join(labels).lower().decode("latin-1"))
    found = ours and question.endswith(_ADDRESS_QUESTION)
    flags = _RESPONSE | _CAN_RECURSE | flags & _RECURSE | (0 if ours else _REFUSED)
    record = _RECORD + socket.inet_aton(address) if found else b""
    return _HEADER.pack(number, flags, 1, found, 0, 0) + question + record
