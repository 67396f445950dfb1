"""Keeping the values of a build's secrets out of its output and its layers."""

import mmap
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ..errors import SandboxError

MAX_SIZE = 500 << 10  # BuildKit's own limit.

_SHORTEST = 8  # Text that is shorter turns up by chance.


class Masker:
    """Passes on output with stars for the values, and for each line of one that has several."""

    def __init__(self, values: Iterable[bytes], on_output: Callable[[bytes], object]) -> None:
        texts = set()
        for value in map(bytes.strip, values):
            lines = [line.strip() for line in value.splitlines()]
            texts |= {line for line in lines if len(lines) == 1 or len(line) >= _SHORTEST}
        longest_first = sorted(texts, key=len, reverse=True)
        self._longest = len(longest_first[0]) if texts else 0
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")
        self._on_output = on_output
        self._held = b""

    def write(self, data: bytes) -> bytes:
        """Returns what it has passed on. An end that may be the start of a value is held back."""
        text = self._held + data
        end = max(text.rfind(b"\n") + 1, len(text) - self._longest)
        end = next(
            (m.start() for m in self._pattern.finditer(text) if m.start() < end < m.end()), end
        )
        self._held = text[end:]
        return self._pass_on(text[:end])

    def finish(self) -> bytes:
        return self._pass_on(self._held)

    def _pass_on(self, text: bytes) -> bytes:
        if text := self._pattern.sub(b"****", text):
            self._on_output(text)
        return text


def check_absent(secrets: Mapping[str, bytes], layer: Path, title: str) -> None:
    """Raise if a step has written a value into its layer, which is an uncompressed tar."""
    with open(layer, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        for name, value in secrets.items():
            if len(value := value.strip()) >= _SHORTEST and content.find(value) >= 0:
                raise SandboxError(
                    f"the build failed at {title}\n  It has left the secret {name!r} in a file, "
                    "which would be a part of the image. Remove that file in the same step."
                )
