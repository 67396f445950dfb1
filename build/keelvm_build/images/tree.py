"""A root filesystem as an index in memory. Content stays where it is until it is written out.

Names and symlinks are resolved within the index, so none can lead out of the tree.
"""

import copy
import io
import tarfile
from collections.abc import Callable, Iterator
from tarfile import TarInfo
from typing import IO

from ..cache import log
from ..host.progress import Progress
from ..host.tools import BuildError

MAX_ENTRIES = 4_000_000

_MAX_LINKS = 40
_MAX_PATH = 4095
_PIECE = 1 << 20
_WARN_HOLES = 1 << 30
XATTR = "SCHILY.xattr."
# Not `trusted.`, by which an image could steer the overlay, nor another machine's labels.
_KEPT_XATTRS = (XATTR + "user.", XATTR + "security.capability")

Opener = Callable[[], IO[bytes]]


class Node:
    """An entry of the tree. Hard links are one node under several names."""

    __slots__ = ("children", "holes", "info", "open")

    def __init__(self, info: TarInfo, open: Opener = io.BytesIO, holes: int = 0) -> None:
        self.holes = holes  # The bytes of a sparse file that are not stored.
        self.info = info
        self.open = open
        self.children: dict[str, Node] = {}


def folder() -> Node:
    info = TarInfo()
    info.type, info.mode = tarfile.DIRTYPE, 0o755
    return Node(info)


def file(content: bytes, mode: int = 0o644) -> Node:
    info = TarInfo()
    info.size, info.mode = len(content), mode
    return Node(info, lambda: io.BytesIO(content))


def components(path: str) -> list[str]:
    return [component for component in path.split("/") if component not in ("", ".")]


def check_path(path: str) -> None:
    if len(path) > _MAX_PATH or "\0" in path:
        raise BuildError(f"the entry {path[:80]!r} has a name that no file can have")


class Tree:
    def __init__(self) -> None:
        self.root = folder()
        self._added = 0

    def add(self, path: str, node: Node) -> None:
        """Put `node` at `path`. A folder that replaces another keeps that one's content."""
        if ".." in (parts := components(path)):
            raise BuildError(f"the entry {path!r} leads out of the tree")
        check_path(path)
        self._added += 1
        if self._added > MAX_ENTRIES:
            raise BuildError(f"an image may have {MAX_ENTRIES:,} entries")
        if parts:
            *parents, name = parts
            parent = self.make_folder("/".join(parents))
            if node.info.isdir() and name in parent.children:
                node.children = parent.children[name].children
            parent.children[name] = node

    def make_folder(self, path: str) -> Node:
        node = self._follow(path, create=True)
        if not node or not node.info.isdir():
            raise BuildError(f"/{path.lstrip('/')} has entries, but is not a folder")
        return node

    def find(self, path: str) -> Node | None:
        return self._follow(path, create=False)

    def find_link(self, path: str) -> Node | None:
        """As `find`, but a symlink at the end is not followed."""
        parents, _, name = "/".join(components(path)).rpartition("/")
        parent = self.find(parents)
        return parent.children.get(name) if parent else None

    def read(self, path: str, limit: int) -> bytes:
        if not (node := self.find(path)) or not node.info.isreg():
            return b""
        with node.open() as content:
            return content.read(limit)

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Yield each path and its node in a fixed order, with a folder before its content."""
        stack = sorted(self.root.children.items(), reverse=True)
        while stack:
            path, node = stack.pop()
            yield path, node
            names = sorted(node.children, reverse=True)
            stack += [(f"{path}/{name}", node.children[name]) for name in names]

    def size(self, *, holes: bool = True) -> int:
        nodes = {node for _, node in self.walk()}
        return sum(node.info.size - (0 if holes else node.holes) for node in nodes)

    def write(self, out: IO[bytes]) -> None:
        """Write the tree as a tar in which no entry's path goes through a symlink."""
        written: dict[Node, str] = {}
        with Progress("packing", self.size()) as progress:
            for path, node in self.walk():
                first = written.setdefault(node, path)
                out.write(_header(node.info, path, first))
                if first == path and node.info.isreg():
                    _copy(node, path, out, progress)
        out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _follow(self, path: str, *, create: bool) -> Node | None:
        """Find the node at `path`, resolving symlinks as the guest would."""
        trail, left, links = [self.root], components(path)[::-1], 0
        while left:
            if not trail[-1].info.isdir():
                return None
            if (name := left.pop()) == "..":
                del trail[max(1, len(trail) - 1) :]
                continue
            if create and name not in trail[-1].children:
                trail[-1].children[name] = folder()
            if not (node := trail[-1].children.get(name)) or links > _MAX_LINKS:
                return None
            if node.info.issym():
                links += 1
                left += components(node.info.linkname)[::-1]
                if node.info.linkname.startswith("/"):
                    del trail[1:]
            else:
                trail.append(node)
        return trail[-1]


def _header(source: TarInfo, path: str, first: str) -> bytes:
    info = copy.copy(source)
    info.name = f"./{path}"  # Or bsdtar would take "c:" for a drive.
    info.uname, info.gname, info.mtime = "", "", max(0, int(source.mtime))
    info.pax_headers = {k: v for k, v in source.pax_headers.items() if k.startswith(_KEPT_XATTRS)}
    if first != path:
        info.type, info.linkname = tarfile.LNKTYPE, f"./{first}"
    elif info.isreg():
        info.type = tarfile.REGTYPE  # It may have been a sparse one.
    if not info.isreg():
        info.size = 0
    return info.tobuf(tarfile.PAX_FORMAT if info.pax_headers else tarfile.GNU_FORMAT)


def _copy(node: Node, path: str, out: IO[bytes], progress: Progress) -> None:
    if node.holes > _WARN_HOLES:
        log.warning("%r has %d GiB of holes, which are slow to pack", f"/{path}", node.holes >> 30)
    left = node.info.size
    with node.open() as content:
        while left:
            if not (piece := content.read(min(left, _PIECE))):
                raise BuildError(f"{path} shrank while it was being read")
            out.write(piece)
            left -= len(piece)
            progress.advance(len(piece))
    out.write(bytes(-node.info.size % tarfile.BLOCKSIZE))
