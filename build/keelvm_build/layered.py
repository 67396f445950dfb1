"""A layered image: a squashfs whose data lies in other files, its layers.

The image's own file has a line with its format, a line of JSON, and padding. Then come the
squashfs's superblock and, after that, its tables. With the layers between those two, in their
order, the parts are one ordinary squashfs. That is all that a guest sees.
"""

import os
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from .host.tools import BuildError

FORMAT = 1
ALIGNMENT = 4096  # Of each part. The superblock has that size.
MAX_LAYERS = 500

_MAGIC = b"keelvm layered image "
_MAX_HEADER = 4 << 20

_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Size = Annotated[int, Meta(gt=0, lt=1 << 50, multiple_of=ALIGNMENT)]


class Header(Struct):
    # From the bottom up, with their sizes. One that is there twice is in the squashfs once.
    layers: Annotated[list[tuple[_Digest, _Size]], Meta(max_length=MAX_LAYERS)]
    files: dict[str, bytes]  # Copies of what the host reads in an image, by their paths in it.


class Part(NamedTuple):
    layer: str | None  # Its digest, or None for the image's own file.
    start: int
    size: int


def write_header(header: Header, out: IO[bytes]) -> None:
    text = b"%s%d\n%s\n" % (_MAGIC, FORMAT, msgspec.json.encode(header))
    out.write(text + bytes(-len(text) % ALIGNMENT))


def header(path: Path) -> Header | None:
    """None if the file is no layered image."""
    return (found := _read(path)) and found[0]


def layers(path: Path) -> list[str]:
    """The digests of the files that this one needs beside it. Empty for any other kind of file."""
    return list(dict(found.layers)) if (found := header(path)) else []


def parts(path: Path) -> list[Part]:
    """The parts that make up a layered squashfs, in order. Empty for any other file."""
    if not (found := _read(path)):
        return []
    tables = (superblock := found[1]) + ALIGNMENT
    middle = [Part(digest, 0, size) for digest, size in dict(found[0].layers).items()]
    last = Part(None, tables, path.stat().st_size - tables)
    return [Part(None, superblock, ALIGNMENT), *middle, last]


def _read(path: Path) -> tuple[Header, int] | None:
    """With where the superblock is."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            return None
        if file.readline(10) != b"%d\n" % FORMAT:
            raise BuildError(f"{path} is an image from a newer keelvm: upgrade it")
        try:
            found = msgspec.json.decode(file.readline(_MAX_HEADER), type=Header)
        except (ValueError, RecursionError) as error:
            raise BuildError(f"the image {path} is damaged: {error}") from None
        end, size = file.tell() + -file.tell() % ALIGNMENT, os.fstat(file.fileno()).st_size
        if size % ALIGNMENT or size <= end + ALIGNMENT:
            raise BuildError(f"the image {path} is truncated")
        return found, end
