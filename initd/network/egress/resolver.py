"""Answering DNS queries with an address for each name, so that a connection tells its name."""

import os
import socket
import struct
from collections.abc import Callable, Iterable

# Amateur radio's range for tests. It is never routed, but unlike the ranges that IANA has set
# aside it passes for public, which agents' fetch tools insist on.
NETWORK = "44.128.0.0/16"
MAX_NAMES = 4096  # Besides those that are pinned.
A, AAAA = b"\0\1\0\1", b"\0\x1c\0\1"  # A question's type and class.

_HEADER = struct.Struct(">HHHHHH")
_RESPONSE, _OPCODE, _RECURSE, _CAN_RECURSE = 0x8000, 0x7800, 0x100, 0x80
_REFUSED = 5
_LONGEST_NAME = 253
_RECORD = b"\xc0\x0c" + A + struct.pack(">IH", 0, 4)  # Never to be cached.


class Addresses:
    """Past the limit, the name that was asked for longest ago is forgotten.

    Addresses are given out in turn, so a forgotten one stays unused for as long as it can. The
    turn starts anywhere, so one that a disk has kept from an earlier boot is hardly ever in use.
    """

    def __init__(self) -> None:
        self.pinned: dict[str, str] = {}  # Never forgotten, since /etc/hosts has them.
        self._recent: dict[str, str] = {}  # Oldest first.
        self.names: dict[str, str] = {}  # By their addresses.
        self._turn = int.from_bytes(os.urandom(2))

    def of(self, name: str) -> str:
        if name in self.pinned:
            return self.pinned[name]
        address = self._recent[name] = self._take(name)
        while len(self._recent) > MAX_NAMES:
            del self.names[self._recent.pop(next(iter(self._recent)))]
        return address

    def pin(self, names: Iterable[str]) -> None:
        """Replace the names that are never forgotten. No name's address changes."""
        self._recent |= self.pinned
        self.pinned = {name: self._take(name) for name in dict.fromkeys(names)}

    def _take(self, name: str) -> str:
        address = self._recent.pop(name, None)
        while address is None:
            self._turn += 1
            high, low = divmod(self._turn % (256 * 254), 254)  # Some programs shun .0 and .255.
            if (free := f"44.128.{high}.{low + 1}") not in self.names:
                address, self.names[free] = free, name
        return address


def parse(query: bytes) -> tuple[str, bytes] | None:
    """The name and the whole question, or None for what is no plain query."""
    if len(query) < _HEADER.size:
        return None
    _, flags, questions, *_ = _HEADER.unpack_from(query)
    labels, at = [], _HEADER.size
    while at < len(query) and 0 < (size := query[at]) < 64:
        labels.append(query[at + 1 : at + 1 + size])
        at += 1 + size
    if flags & (_RESPONSE | _OPCODE) or questions != 1 or at + 5 > len(query) or query[at]:
        return None
    name = b".".join(labels).lower().decode("latin-1")
    return (name, query[_HEADER.size : at + 5]) if len(name) <= _LONGEST_NAME else None


def answer(
    query: bytes, address_of: Callable[[str], str], is_ours: Callable[[str], bool]
) -> bytes | None:
    """None for what is no plain query. A refusal sends the asker on to its next resolver."""
    if not (parsed := parse(query)):
        return None
    (name, question), (number, flags, *_) = parsed, _HEADER.unpack_from(query)
    found = (ours := is_ours(name)) and question.endswith(A)
    flags = _RESPONSE | _CAN_RECURSE | flags & _RECURSE | (0 if ours else _REFUSED)
    record = _RECORD + socket.inet_aton(address_of(name)) if found else b""
    return _HEADER.pack(number, flags, 1, found, 0, 0) + question + record
