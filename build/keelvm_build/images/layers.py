"""A layer of a container image, in the form in which the store keeps it.

Its file begins with the content of its regular files, as a squashfs has that: compressed blocks,
and fragments that each hold many small files. Then comes its listing, with the tar's entries in
their order. Nothing in it depends on the layers below, so all images can share it.
"""

import os
import stat
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO

import lz4.block
import msgspec
from msgspec import Struct, structs

from .. import store
from ..host.progress import Progress
from ..host.tools import BuildError
from ..layered import ALIGNMENT
from .archives import Archive
from .tree import BLOCK, Entry

MAX_SIZE = 1 << 40

# Half of what squashfs allows. A guest caches only three, and small files that are read together
# may be in many layers.
_FRAGMENT = BLOCK // 2
_AS_IT_IS = 1 << 24  # In a block's size: it is not compressed.
_ZEROS = bytes(BLOCK)
_END = struct.Struct("<QQ")  # Where the listing is, and its size.


class _Listing(Struct, array_like=True):
    entries: list[Entry]
    fragments: list[tuple[int, int]]  # Where each is, and its size.


class Packer:
    """Writes files' content to `out`, from that file's start."""

    def __init__(self, out: IO[bytes]) -> None:
        self._out = out
        self._size = 0
        self._small = bytearray()
        self._fragments: list[tuple[int, int]] = []

    def add(self, entry: Entry, blocks: Iterable[bytes]) -> Entry:
        """Returns the entry with where its content is now.

        A small file is at `start` in its `fragment`. A larger one begins at
        `start` in `out`, and `blocks` has the size of each, or 0 for a hole.
        """
        if 0 < entry.size < _FRAGMENT:
            if len(self._small) + entry.size > _FRAGMENT:
                self._end_fragment()
            start = len(self._small)
            self._small += b"".join(blocks)
            return structs.replace(entry, start=start, fragment=len(self._fragments), blocks=b"")
        start, sizes, holes = self._size, bytearray(), 0
        for block in blocks:
            is_hole = block == _ZEROS
            holes += BLOCK * is_hole
            sizes += (0 if is_hole else self._write(block)).to_bytes(4, "little")
        return structs.replace(entry, start=start, fragment=-1, blocks=bytes(sizes), holes=holes)

    def finish(self) -> list[tuple[int, int]]:
        """Returns where each fragment is, and its size."""
        if self._small:
            self._end_fragment()
        return self._fragments

    def _end_fragment(self) -> None:
        self._fragments.append((self._size, self._write(bytes(self._small))))
        self._small.clear()

    def _write(self, block: bytes) -> int:
        packed: bytes = lz4.block.compress(block, store_size=False)
        data, flag = (packed, 0) if len(packed) < len(block) else (block, _AS_IT_IS)
        self._size += self._out.write(data)
        return len(data) | flag


class Layer:
    """A layer in the store, as a source of a tree's files."""

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self._path = store.path(digest)
        try:
            self.size = self._path.stat().st_size
            start, length = _END.unpack(_read(self._path, self.size - _END.size, _END.size))
            packed = _read(self._path, start, min(length, self.size))
            listing = msgspec.msgpack.decode(lz4.block.decompress(packed), type=_Listing)
        except (OSError, ValueError, OverflowError, struct.error, lz4.block.LZ4BlockError) as error:
            raise BuildError(f"the layer {self._path} is missing or damaged: {error}") from None
        self.entries, self.fragments = listing.entries, listing.fragments

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        if entry.fragment >= 0:
            fragment = _block(self._path, *self.fragments[entry.fragment])
            yield fragment[entry.start : entry.start + entry.size]
        start = entry.start
        for (size,) in struct.iter_unpack("<I", entry.blocks):
            yield _block(self._path, start, size) if size else _ZEROS
            start += size & ~_AS_IT_IS


def add(archive: Archive, title: str) -> str:
    """Convert a layer's tar into the store, and return its digest there."""
    total = sum(entry.size for entry in archive.entries if stat.S_ISREG(entry.mode))
    if total > MAX_SIZE:  # Holes count, since they take time.
        raise BuildError(f"{title} has more than {MAX_SIZE >> 40} TiB of files")
    with store.draft() as path, Progress(f"packing {title}", total) as progress:
        with open(path, "wb", buffering=1 << 20) as out:
            packer, entries = Packer(out), []
            for entry in archive.entries:
                if stat.S_ISREG(entry.mode):
                    entry = packer.add(entry, archive.blocks(entry))
                    progress.advance(entry.size)
                entries.append(entry)
            packed = lz4.block.compress(msgspec.msgpack.encode(_Listing(entries, packer.finish())))
            end = _END.pack(out.tell(), len(packed))
            out.write(packed)
            out.write(bytes(-(out.tell() + len(end)) % ALIGNMENT) + end)
        return store.adopt(path)


def are_alike(first: str, second: str) -> bool:
    """Whether two layers differ in nothing but times."""
    one, other = Layer(first), Layer(second)
    return len(one.entries) == len(other.entries) and all(
        structs.replace(a, mtime=b.mtime) == b
        and all(map(bytes.__eq__, one.blocks(a), other.blocks(b)))
        for a, b in zip(one.entries, other.entries, strict=True)
    )


@lru_cache(maxsize=16)  # The files of one fragment are mostly read in a row.
def _block(path: Path, start: int, size: int) -> bytes:
    data = _read(path, start, size & ~_AS_IT_IS)
    try:
        return data if size & _AS_IT_IS else lz4.block.decompress(data, uncompressed_size=BLOCK)
    except lz4.block.LZ4BlockError as error:
        raise BuildError(f"the layer {path} is damaged: {error}") from None


def _read(path: Path, start: int, size: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, start)
