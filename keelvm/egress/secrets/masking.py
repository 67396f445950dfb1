"""Starring out whatever looks like a part of a secret.

A secret is cut into blocks, such that any 16 of its characters in a row hold a whole one. Where a
block is found, as much of the word around it as could be the secret is starred out, whether or not
it is. Nothing is compared character by character: a guest that has an API echo its guesses could
then learn the secret one character at a time, from which of them come back as stars.

Stars take the place of bytes one for one, so nothing has to be held back.
"""

import base64
import re
import string
from bisect import bisect_left
from collections.abc import Iterable, Iterator

_RUN = 16
_WORD = (string.ascii_letters + string.digits + "-_+/=%\\").encode()
# A printable character as JSON, a URL and HTML escape it: by its code, or as itself.
_ESCAPES = [
    re.compile(rb"\\(?:u00([2-7][0-9a-fA-F])|([\"'/\\]))"),
    re.compile(rb"%([2-7][0-9a-fA-F])"),
    re.compile(rb"&#x([2-7][0-9a-fA-F]);"),
]
_IN_ESCAPES = b"&#;"  # Besides what is in words.
_LEVELS = 2  # As for a URL in JSON, or JSON in JSON.
_LONGEST_ESCAPE = 12
_MOST_CHARACTERS = 128 << 10  # Of all values. Past that, the older half is forgotten.
_FEW_NEEDLES = 1000  # Up to here, a search for each is quicker than a look-up at each place.

_Span = tuple[int, int]


class Mask:
    def __init__(self, values: Iterable[str] = ()) -> None:
        # For each text to look for, how much of a secret may stand before it and after it.
        self._needles: dict[bytes, _Span] = {}
        self._secrets: list[bytes] = []  # The oldest first.
        if values:
            self.add(values)

    def add(self, values: Iterable[str]) -> None:
        """Give all that are current. Earlier ones stay masked."""
        current = [value.encode() for value in values]
        new = [secret for secret in current if secret not in self._secrets]
        older = [secret for secret in self._secrets if secret not in current]
        if sum(map(len, older)) > _MOST_CHARACTERS:
            older, self._needles = older[len(older) // 2 :], {}
            new = [*older, *current]
        self._secrets = [*older, *current]
        forms = {form for s in new for form in (s, s.replace(b" ", b"+"))}
        for needle, before, after in (found for form in forms for found in _needles(form)):
            known = self._needles.get(needle, (0, 0))
            self._needles[needle] = max(known[0], before), max(known[1], after)
        self._word = bytes({*_WORD, *b"".join(self._secrets)})
        self._sizes = {*map(len, self._needles)}
        self._in_word = bytes(byte in self._word + _IN_ESCAPES for byte in range(256))
        self._long_run = re.compile(b"\1" * min(self._sizes) + b"\1*")
        self._reach = _LONGEST_ESCAPE * 2 * max(map(len, self._secrets))

    def hide(self, data: bytes) -> bytes:
        # Most data has no secret, and its long words are enough to tell. They are quick to find.
        runs = self._long_run.finditer(data.translate(self._in_word))
        if not self._spans(b"\0".join(data[run.start() : run.end()] for run in runs), _LEVELS):
            return data
        hidden = bytearray(data)
        for start, end in self._spans(data, _LEVELS):
            hidden[start:end] = b"*" * (end - start)
        return bytes(hidden)

    def last_word(self, data: bytes) -> bytes:
        """The end of `data` in which a secret could have begun that goes on after it."""
        data = data[-self._reach :]
        return data[len(data.rstrip(self._word + _IN_ESCAPES)) :]

    def _spans(self, data: bytes, levels: int) -> list[_Span]:
        spans = list(self._find(data))
        for escape in _ESCAPES if levels else ():
            plain, count = escape.subn(_character, data)
            if count and (inner := self._spans(plain, levels - 1)):
                spans += _before_unescaping(inner, escape.finditer(data))
        return spans

    def _find(self, data: bytes) -> Iterator[_Span]:
        for needle in self._needles_in(data):
            (before, after), at = self._needles[needle], data.find(needle)
            while at >= 0:
                end = at + len(needle)
                left, right = data[max(at - before, 0) : at], data[end : end + after]
                start = at - len(left) + len(left.rstrip(self._word))
                yield start, end + len(right) - len(right.lstrip(self._word))
                at = data.find(needle, at + 1)

    def _needles_in(self, data: bytes) -> Iterable[bytes]:
        if len(self._needles) <= _FEW_NEEDLES:
            return [needle for needle in self._needles if needle in data]
        parts = (data[at : at + size] for size in self._sizes for at in range(len(data)))
        return self._needles.keys() & parts


class MaskedStream:
    """Finds a secret also where it is split between pieces."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._word = b""

    def hide(self, piece: bytes) -> bytes:
        sent, data = len(self._word), self._word + piece
        self._word = self._mask.last_word(data)
        return self._mask.hide(data)[sent:]


def _needles(secret: bytes) -> Iterator[tuple[bytes, int, int]]:
    """What to search for: each block, plain and in base64, with the lengths of its surroundings."""
    # Eight hex digits would turn up by chance in a list of hashes, and so would a part of a word.
    is_one_case = (end := secret[-_RUN:]) in (end.lower(), end.upper())
    size = 12 if is_one_case and len(secret) >= 2 * 12 - 1 else 8  # Any split leaves one whole.
    last = max(len(secret) - size, 0)
    # A long key often begins with its maker's name, which ordinary text has too.
    first = _RUN - size if last >= _RUN - 1 else 0
    for at in (*range(first, last, min(size, _RUN + 1 - size)), last):
        block = secret[at : at + size]
        yield block, at, last - at
        for shift in range(3) if len(block) >= 8 else ():
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                # Without the letters at its ends that depend on its neighbours too.
                own = slice(-(-4 * shift // 3), 4 * (shift + size) // 3)
                yield encode(bytes(shift) + block)[own], at * 4 // 3 + 2, (last - at) * 4 // 3 + 2


def _character(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 16)]) if escape[1] else escape[2]


def _before_unescaping(spans: list[_Span], escapes: Iterable[re.Match[bytes]]) -> Iterator[_Span]:
    """Where spans of an unescaped text lay before these escapes were replaced."""
    places, lost = [], [0]
    for escape in escapes:
        places.append(escape.start() - lost[-1])
        lost.append(lost[-1] + len(escape[0]) - 1)
    for start, end in spans:
        yield start + lost[bisect_left(places, start)], end + lost[bisect_left(places, end)]
