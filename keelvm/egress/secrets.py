"""Replacing a guest's placeholders with the real secrets, and hiding those in the answers."""

import base64
import binascii
from collections.abc import Mapping
from contextlib import suppress

from .http.messages import Headers

_HELD_BACK = 8  # A shorter start of a secret is let through, or plain text would be kept waiting.


def placeholder(name: str) -> str:
    """The same at each start, since running programs keep it across a pause and a fork."""
    return f"keelvm-secret-{name}-placeholder"


class Swap:
    """For one request. If the answer echoes a secret that was put in, it is starred out."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._hidden: set[bytes] = set()
        self._seen = b""  # The end of the body so far.
        self._held = 0  # How much of that has not been passed on.
        self.used: list[str] = []

    def put_in(self, headers: Headers) -> Headers:
        swapped = [(name, self._into_header(value)) for name, value in headers]
        if not self.used:
            return swapped
        kept = [pair for pair in swapped if pair[0].lower() != b"accept-encoding"]
        return [*kept, (b"accept-encoding", b"identity")]  # An echo must be there to be seen.

    def hide(self, data: bytes) -> bytes:
        for secret in sorted(self._hidden, key=len, reverse=True):
            data = data.replace(secret, b"*" * len(secret))
        return data

    def hide_in_headers(self, headers: Headers) -> Headers:
        return [(name, self.hide(value)) for name, value in headers]

    def hide_in_stream(self, piece: bytes) -> bytes:
        """An empty piece is the end."""
        if not self._hidden:
            return piece
        passed_on = len(self._seen) - self._held
        data = self._seen + piece
        begun = max(_overlap(data, secret) for secret in self._hidden) if piece else 0
        self._held = min(begun, len(data) - passed_on) if begun >= _HELD_BACK else 0
        self._seen = data[-max(map(len, self._hidden)) :]
        return self.hide(data)[passed_on : len(data) - self._held]

    def _into_header(self, value: bytes) -> bytes:
        scheme, _, token = value.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(binascii.Error):
                plain = base64.b64decode(token.strip(), validate=True)
                if (swapped := self._into(plain)) != plain:
                    self._hidden.add(token := base64.b64encode(swapped))
                    return b"%s %s" % (scheme, token)
        return self._into(value)

    def _into(self, text: bytes) -> bytes:
        for name, value in self._secrets.items():
            if (mark := placeholder(name).encode()) in text:
                text = text.replace(mark, value.encode())
                self._hidden.add(value.encode())
                self.used += [name] * (name not in self.used)
        return text


def _overlap(data: bytes, secret: bytes) -> int:
    """The length of the longest end of `data` that begins `secret`, short of all of it."""
    at = max(0, len(data) - len(secret) + 1)
    while (at := data.find(secret[:1], at)) >= 0:
        if secret.startswith(data[at:]):
            return len(data) - at
        at += 1
    return 0
