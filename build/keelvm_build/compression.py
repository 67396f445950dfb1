"""Unpacking compressed data. Python reads gzip and xz, since not every `zstd` is built to."""

import gzip
import lzma
import shutil
import zlib
from collections.abc import Callable
from io import BufferedReader, RawIOBase
from typing import IO, cast

from . import programs
from .host import tools
from .host.tools import BuildError

GZIP = b"\x1f\x8b"

_XZ = (b"\xfd7zXZ\0", b"\x5d\0\0")  # The second is its forerunner, lzma.


class _Counted(RawIOBase):
    """A source that reports how much is read of it. A pipe could not be asked for its position."""

    def __init__(self, source: BufferedReader, advance: Callable[[int], None]) -> None:
        self._source = source
        self._advance = advance

    def read(self, size: int = -1) -> bytes:
        self._advance(len(piece := self._source.read(size)))
        return piece


def unpack(
    file: BufferedReader, out: IO[bytes], advance: Callable[[int], None] = lambda count: None
) -> None:
    """Write the content to `out`, a real file. What is not compressed is copied as it is.

    `advance` is called with the size of each piece that is read.
    """
    head, source = file.peek(6), cast(IO[bytes], _Counted(file, advance))
    if not head.startswith((GZIP, *_XZ)):
        command: list[tools.Argument] = [
            programs.find("zstd"),
            "--decompress",
            "--force",
            "--stdout",
        ]
        with tools.feeding(command, stdout=out.fileno()) as pipe:
            shutil.copyfileobj(source, pipe)
        return
    try:
        with gzip.open(source) if head.startswith(GZIP) else lzma.open(source) as content:
            shutil.copyfileobj(content, out, 1 << 20)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise BuildError(str(error)) from None
