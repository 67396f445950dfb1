"""A root filesystem as an index in memory. Content stays where it is until it is written out.

Names and symlinks are resolved within the index, so none can lead out of the tree.
"""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from tarfile import TarInfo
from typing import IO, Protocol

from msgspec import Struct

from ..cache import log
from ..host.progress import Progress
from ..host.tools import BuildError

MAX_ENTRIES = 4_000_000
BLOCK = 128 << 10  # The size of a squashfs's blocks, in which all content is read.
XATTR = "SCHILY.xattr."
TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}

_MAX_LINKS = 40
_MAX_NAME = 255
_MAX_PATH = 4095
_WARN_HOLES = 1 << 30
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a tar says about one path. Layers store these, so the order of the fields is fixed."""

    path: bytes  # As `clean` gives it.
    mode: int  # With the type's bits. A hard link has none.
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0  # For a device, its number.
    link: bytes = b""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    holes: int = 0  # The bytes of a sparse file that are not stored.
    # Where its source has the content: see `layers.Packer`.
    start: int = 0
    fragment: int = -1
    blocks: bytes = b""


class Source(Protocol):
    def blocks(self, entry: Entry) -> Iterator[bytes]:
        """A regular file's content. Each piece but the last has the size BLOCK."""


class Content:
    """A source that has one file's content in memory."""

    def __init__(self, data: bytes = b"") -> None:
        self._data = data

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        return (self._data[at : at + BLOCK] for at in range(0, len(self._data), BLOCK))


class Node(Struct, eq=False, gc=False):
    """A file or a folder of the tree. Hard links are one node under several names."""

    entry: Entry
    source: Source
    children: "dict[bytes, Node] | None" = None  # Only a folder has them.


def clean(path: str | bytes) -> bytes:
    """The path without `.` and outer slashes. Raises if no file in a tree can have it."""
    given = os.fsencode(path)
    names = _names(given[: _MAX_PATH + 1])
    if b".." in names:
        raise BuildError(f"the entry {os.fsdecode(path)!r} leads out of the tree")
    if len(given) > _MAX_PATH or b"\0" in given or max(map(len, names), default=0) > _MAX_NAME:
        raise BuildError(f"the entry {os.fsdecode(path)[:80]!r} has a name that no file can have")
    return b"/".join(names)


def _names(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def _folder() -> Node:
    return Node(Entry(b"", stat.S_IFDIR | 0o755), Content(), {})


class Tree:
    def __init__(self) -> None:
        self.top: dict[bytes, Node] = {}
        self.root = Node(_folder().entry, Content(), self.top)
        self._added = 0

    def add(self, entries: Iterable[Entry], source: Source) -> None:
        """A folder that replaces another keeps that one's content."""
        last, siblings = None, self.top  # Most entries are in the same folder as the one before.
        for entry in entries:
            self._added += 1
            if self._added > MAX_ENTRIES:
                raise BuildError(f"an image may have {MAX_ENTRIES:,} entries")
            parent, _, name = entry.path.rpartition(b"/")
            if not name:
                continue
            if parent != last:
                last, siblings = parent, self.make_folder(parent)
            kind, old = entry.mode & 0o170000, siblings.get(name)
            if kind == stat.S_IFDIR:
                siblings[name] = Node(entry, source, (old and old.children) or {})
            else:
                siblings[name] = Node(entry, source) if kind else self._linked_to(entry)
            if old:  # It may have been a symlink on the way to this very folder.
                last = None

    def add_layer(self, entries: Sequence[Entry], source: Source) -> None:
        """Add a container layer. Whiteouts come first, as they hide only lower layers' files."""
        marks = {e.path: e for e in entries if _WHITEOUT in e.path and b"/.wh." in b"/" + e.path}
        own = {entry.path for entry in entries if stat.S_ISDIR(entry.mode)} if marks else set()
        for path in marks:
            *parents, name = path.split(b"/")
            # A symlink on the way is followed, unless this layer puts a folder in its place.
            replaced = own & {*accumulate(parents, lambda a, b: a + b"/" + b)}
            if any(n and stat.S_ISLNK(n.entry.mode) for n in map(self._find_link, replaced)):
                continue
            if not ((folder := self.find(b"/".join(parents))) and folder.children):
                continue
            if name == _OPAQUE:
                folder.children.clear()
            else:
                folder.children.pop(name.removeprefix(_WHITEOUT), None)
        self.add((e for e in entries if e.path not in marks) if marks else entries, source)

    def add_file(self, path: str, content: bytes, mode: int = 0o644) -> None:
        self.add([Entry(clean(path), stat.S_IFREG | mode, size=len(content))], Content(content))

    def make_folder(self, path: str | bytes) -> dict[bytes, Node]:
        """Returns its children."""
        node = self._follow(os.fsencode(path), create=True)
        if not node or node.children is None:
            raise BuildError(f"/{os.fsdecode(path).lstrip('/')} has entries, but is not a folder")
        return node.children

    def find(self, path: str | bytes) -> Node | None:
        return self._follow(os.fsencode(path), create=False)

    def read(self, path: str, limit: int) -> bytes:
        """A file's beginning. Empty if there is no such file."""
        found = bytearray()
        if (node := self.find(path)) and stat.S_ISREG(node.entry.mode):
            for block in node.source.blocks(node.entry):
                if len(found := found + block) >= limit:
                    break
        return bytes(found[:limit])

    def walk(self) -> Iterator[tuple[bytes, Node]]:
        """Yield each path and its node in a fixed order, with a folder before its content."""
        stack = sorted(self.top.items(), reverse=True)
        while stack:
            path, node = stack.pop()
            yield path, node
            children = sorted((node.children or {}).items(), reverse=True)
            stack += [(path + b"/" + name, child) for name, child in children]

    def size(self, *, holes: bool = True) -> int:
        files = {node for _, node in self.walk() if stat.S_ISREG(node.entry.mode)}
        return sum(node.entry.size - (0 if holes else node.entry.holes) for node in files)

    def write(self, out: IO[bytes]) -> None:
        """Write the tree as a tar in which no entry's path goes through a symlink."""
        written: dict[Node, bytes] = {}
        with Progress("packing", self.size()) as progress:
            for path, node in self.walk():
                first = written.setdefault(node, path)
                out.write(_header(node.entry, path, first))
                if first == path and stat.S_ISREG(node.entry.mode):
                    _copy(node, os.fsdecode(path), out, progress)
        out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _linked_to(self, entry: Entry) -> Node:
        if not (target := self._find_link(entry.link)) or target.children is not None:
            path, link = os.fsdecode(entry.path), os.fsdecode(entry.link)
            raise BuildError(f"{path!r} is a hard link to {link!r}, which is no file")
        return target

    def _find_link(self, path: bytes) -> Node | None:
        """As `find`, but a symlink at the end is not followed."""
        parents, _, name = b"/".join(_names(path)).rpartition(b"/")
        return (parent.children or {}).get(name) if (parent := self.find(parents)) else None

    def _follow(self, path: bytes, *, create: bool) -> Node | None:
        """Find the node at `path`, resolving symlinks as the guest would."""
        trail, left, links = [self.root], path.split(b"/")[::-1], 0
        while left:
            if (name := left.pop()) in (b"", b"."):
                continue
            if (children := trail[-1].children) is None:
                return None
            if name == b"..":
                del trail[max(1, len(trail) - 1) :]
                continue
            if create and name not in children:
                children[clean(name)] = _folder()
            if not (node := children.get(name)) or links > _MAX_LINKS:
                return None
            if node.children is None and stat.S_ISLNK(node.entry.mode):
                links += 1
                left += node.entry.link.split(b"/")[::-1]
                if node.entry.link.startswith(b"/"):
                    del trail[1:]
            else:
                trail.append(node)
        return trail[-1]


def _header(entry: Entry, path: bytes, first: bytes) -> bytes:
    info = TarInfo(f"./{os.fsdecode(path)}")  # Or bsdtar would take "c:" for a drive.
    info.type, info.mode = TAR_TYPES[stat.S_IFMT(entry.mode)], stat.S_IMODE(entry.mode)
    info.uid, info.gid, info.mtime = entry.uid, entry.gid, entry.mtime
    info.linkname = os.fsdecode(entry.link)
    info.pax_headers = {XATTR + os.fsdecode(k): os.fsdecode(v) for k, v in entry.xattrs}
    if first != path:
        info.type, info.linkname = tarfile.LNKTYPE, f"./{os.fsdecode(first)}"
    elif info.isreg():
        info.size = entry.size
    elif info.isdev():
        info.devmajor, info.devminor = os.major(entry.size), os.minor(entry.size)
    return info.tobuf(tarfile.PAX_FORMAT if info.pax_headers else tarfile.GNU_FORMAT)


def _copy(node: Node, path: str, out: IO[bytes], progress: Progress) -> None:
    if (holes := node.entry.holes) > _WARN_HOLES:
        log.warning("%r has %d GiB of holes, which are slow to pack", f"/{path}", holes >> 30)
    left = node.entry.size
    for block in node.source.blocks(node.entry):
        left -= out.write(block)
        progress.advance(len(block))
    if left:
        raise BuildError(f"{path} shrank while it was being read")
    out.write(bytes(-node.entry.size % tarfile.BLOCKSIZE))
