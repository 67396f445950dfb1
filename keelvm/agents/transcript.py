"""Copying an agent's output to the host as it comes, and telling from it what the agent does."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vsock_rpc import AsyncGuest
from vsock_rpc.internal import printable_lines

from ..errors import SandboxError

MAX_SIZE = 1 << 30

_PIECE = 4 << 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Transcript:
    """The guest's file for one turn, which is the host's file from `offset` on."""

    def __init__(self, source: str, target: Path, offset: int, shown: Sequence[str]) -> None:
        self._source, self._target, self._offset, self._shown = source, target, offset, shown
        self._rest = b""
        target.touch()

    async def catch_up(self, guest: AsyncGuest) -> list[str]:
        """Returns what a person would want to see of the new part."""
        said: list[str] = []
        while data := await self._read(guest):
            with self._target.open("ab") as file:
                file.write(data)
            *lines, rest = (self._rest + data).split(b"\n")
            self._rest = rest[-_PIECE:]
            said = [*said, *(text for line in lines for text in self._texts(line))][-1000:]
            if len(data) < _PIECE:
                break
        return said

    async def _read(self, guest: AsyncGuest) -> bytes:
        if (copied := self._target.stat().st_size - self._offset) > MAX_SIZE:
            raise SandboxError(f"the agent has printed more than {MAX_SIZE >> 30} GiB")
        with suppress(FileNotFoundError):
            return await guest.files.read(self._source, offset=max(0, copied), length=_PIECE)
        return b""

    def _texts(self, line: bytes) -> Iterator[str]:
        texts = [line.decode(errors="replace")]
        if self._shown and line.startswith(b"{"):
            with suppress(ValueError, RecursionError):
                event = json.loads(line)
                texts = [text for path in self._shown for text in _at(event, path.split("."))]
        for text in texts:
            if text := _COLOURS.sub("", text[:20_000]).strip():
                yield printable_lines(text)


def _at(value: object, path: list[str]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _at(item, path)
    elif path and isinstance(value, dict):
        yield from _at(value.get(path[0]), path[1:])
    elif not path and isinstance(value, str):
        yield value
