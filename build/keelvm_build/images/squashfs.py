"""Writing the superblock and the tables of a squashfs whose data is in layers.

mksquashfs can only copy data into its output. The format is in Linux's fs/squashfs/squashfs_fs.h.
Each inode is of the extended kind, since only that has room for links and attributes.
"""

import io
import stat
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import IO

import lz4.block

from ..host.tools import BuildError
from ..layered import ALIGNMENT
from .layers import Layer, Packer
from .tree import BLOCK, Entry, Node, Source, Tree

_TABLE_BLOCK = 8192
_AS_IT_IS = 0x8000  # In the size of a table's block: it is not compressed.
_ABSENT = 0xFFFFFFFF
_MAX_RUN = 256
_MAX_IDS = 65535
_LZ4, _LZ4_OPTIONS = 5, struct.pack("<HII", _AS_IT_IS | 8, 1, 0)
# It has the compressor's options, and an export table. Without that, an overlay on it cannot keep
# hard links together.
_FLAGS = 0x400 | 0x80
_TYPES = {
    stat.S_IFDIR: 1,
    stat.S_IFREG: 2,
    stat.S_IFLNK: 3,
    stat.S_IFBLK: 4,
    stat.S_IFCHR: 5,
    stat.S_IFIFO: 6,
}
_EXTENDED = 7  # Added to a type.
_NAMESPACES = {b"user": 0, b"security": 2}

_SUPERBLOCK = struct.Struct("<4s4I6H8Q")
_INODE = struct.Struct("<4H2I")  # Its type, mode, owner, group, time and number.
_FILE = struct.Struct(_INODE.format + "3Q4I")
_FOLDER = struct.Struct("<4I2HI")
_NAME = struct.Struct("<HhHH")
_THREE = struct.Struct("<3I")

_Written = tuple[int, int, int]  # An inode's reference, number and type.


def write(tree: Tree, layers: Sequence[Layer], out: IO[bytes]) -> None:
    """Write the superblock, and then what follows the layers. Each of those is given once.

    Content from any other source is packed before the tables.
    """
    places: dict[Source, tuple[int, int]] = {}
    fragments: list[tuple[int, int]] = []
    end = ALIGNMENT
    for layer in layers:
        places[layer] = end, len(fragments)
        fragments += [(end + start, size) for start, size in layer.fragments]
        end += layer.size
    packer = Packer(rest := io.BytesIO())
    tables = _Tables(places, packer, (end, len(fragments)))
    root = tables.add_tree(tree)
    fragments += [(end + start, size) for start, size in packer.finish()]

    def put(data: bytes) -> int:
        """Returns where it is in the squashfs."""
        return end + rest.tell() + rest.write(data) - len(data)

    def put_indexed(data: bytes, head: bytes = b"") -> int:
        """A table that is found by a list of its blocks. Returns where that is."""
        (table := _Table()).add(data)
        start = put(table.finish())
        return put(head + _numbers("Q", [start + offset for offset in table.offsets]))

    # The kernel insists on this order.
    inodes, folders = put(tables.inodes.finish()), put(tables.folders.finish())
    fragment_table = put_indexed(b"".join(struct.pack("<QI4x", *one) for one in fragments))
    exports = put_indexed(_numbers("Q", tables.references))
    ids = put_indexed(_numbers("I", list(tables.ids)))
    head = struct.pack("<QI4x", put(tables.xattrs.finish()), len(tables.xattr_sets))
    xattrs = put_indexed(b"".join(tables.xattr_sets), head)
    superblock = _SUPERBLOCK.pack(
        *(b"hsqs", len(tables.references), 0, BLOCK, len(fragments)),
        *(_LZ4, BLOCK.bit_length() - 1, _FLAGS, len(tables.ids), 4, 0),
        *(root, end + rest.tell(), ids, xattrs, inodes, folders, fragment_table, exports),
    )
    out.write((superblock + _LZ4_OPTIONS).ljust(ALIGNMENT, b"\0"))
    out.write(rest.getvalue() + bytes(-rest.tell() % ALIGNMENT))


def _numbers(kind: str, values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}{kind}", *values)


class _Table:
    """Bytes in blocks that are compressed one by one."""

    def __init__(self) -> None:
        self.offsets: list[int] = []  # Of the blocks.
        self._packed = bytearray()
        self._open = bytearray()

    def add(self, data: bytes) -> int:
        """Returns its reference: the offset of its block, and in 16 bits its offset in that."""
        reference = len(self._packed) << 16 | len(self._open)
        self._open += data
        while len(self._open) >= _TABLE_BLOCK:
            self._end_block()
        return reference

    def finish(self) -> bytes:
        if self._open:
            self._end_block()
        return bytes(self._packed)

    def _end_block(self) -> None:
        block = self._open[:_TABLE_BLOCK]
        del self._open[:_TABLE_BLOCK]
        packed = lz4.block.compress(block, store_size=False)
        data, flag = (packed, 0) if len(packed) < len(block) else (block, _AS_IT_IS)
        self.offsets.append(len(self._packed))
        self._packed += (len(data) | flag).to_bytes(2, "little") + data


class _Ids(dict[int, int]):
    """The place of each uid and gid in their table."""

    def __missing__(self, key: int) -> int:
        if len(self) == _MAX_IDS:
            raise BuildError(f"an image may have {_MAX_IDS:,} owners and groups")
        return self.setdefault(key, len(self))


class _Tables:
    """`places` has, for each layer, where it begins and the number of its first fragment."""

    def __init__(
        self, places: Mapping[Source, tuple[int, int]], packer: Packer, own_place: tuple[int, int]
    ) -> None:
        self.inodes, self.folders, self.xattrs = _Table(), _Table(), _Table()
        self.references: list[int] = []  # Of the inodes, whose numbers begin at 1.
        self.ids = _Ids()
        self.xattr_sets: list[bytes] = []
        self._known_xattrs: dict[object, int] = {(): _ABSENT}
        self._places, self._packer, self._own_place = places, packer, own_place
        # No file has this. With no table, listing a file's attributes would fail, and BuildKit too.
        self._add_xattrs(((b"user.keelvm", b""),))

    def add_tree(self, tree: Tree) -> int:
        """Returns the root's reference."""
        # A folder's inode has its parent's number, and a parent lists where its children are. So
        # folders get their numbers first, and are written from the bottom up.
        folders: list[tuple[Node, dict[bytes, Node], int]] = []
        pending = [(tree.root, tree.top, 0)]
        while pending:
            folders.append(found := pending.pop())
            # By name, whichever layer each came from. A guest caches only eight blocks of tables.
            inside = [found[1][name] for name in sorted(found[1])]
            pending += [(n, n.children, len(folders)) for n in inside if n.children is not None]
        links = Counter(chain.from_iterable(children.values() for _, children, _ in folders))
        self.references += [0] * len(folders)
        written: dict[Node, _Written] = {}
        for number, (folder, children, parent) in reversed([*enumerate(folders, 1)]):
            listed = []
            for name in sorted(children):
                if not (inode := written.get(node := children[name])):
                    inode = written[node] = self._add_file(node, links[node])
                listed.append((name, inode))
            parent = parent or len(self.references) + 1  # As mksquashfs has it for the root.
            written[folder] = self._add_folder(folder.entry, listed, number, parent)
        return self.references[0]

    def _add_file(self, node: Node, links: int) -> _Written:
        entry, number = node.entry, len(self.references) + 1
        kind, xattrs = _TYPES[entry.mode & 0o170000], self._add_xattrs(entry.xattrs)
        if kind == _TYPES[stat.S_IFREG]:
            if not (place := self._places.get(node.source)):
                entry, place = self._packer.add(entry, node.source.blocks(entry)), self._own_place
            if entry.fragment < 0:
                start, fragment, offset = place[0] + entry.start, _ABSENT, 0
            else:
                start, fragment, offset = 0, place[1] + entry.fragment, entry.start
            # In one step, since nearly all of an image's entries come this way.
            data = _FILE.pack(
                *(kind + _EXTENDED, entry.mode & 0o7777, self.ids[entry.uid], self.ids[entry.gid]),
                *(entry.mtime, number, start, entry.size, entry.holes, links, fragment, offset),
                xattrs,
            )
            data += entry.blocks
        else:
            data = self._head(entry, number) + _numbers("I", [links])
            if stat.S_ISLNK(entry.mode):
                data += _numbers("I", [len(entry.link)]) + entry.link
            elif not stat.S_ISFIFO(entry.mode):
                data += _numbers("I", [entry.size])
            data += _numbers("I", [xattrs])
        self.references.append(reference := self.inodes.add(data))
        return reference, number, kind

    def _add_folder(
        self, entry: Entry, listed: Sequence[tuple[bytes, _Written]], number: int, parent: int
    ) -> _Written:
        start = self.folders.add(b"")
        size, block, shortcuts = 0, start >> 16, []
        for first_name, run in _runs(listed):
            if (here := self.folders.add(run) >> 16) != block:  # A look-up can begin there.
                shortcuts.append(_THREE.pack(size, block := here, len(first_name) - 1) + first_name)
            size += len(run)
        kind = _TYPES[stat.S_IFDIR]
        links = 2 + sum(inode[2] == kind for _, inode in listed)
        fields = links, size + 3, start >> 16, parent, len(shortcuts), start & 0xFFFF
        data = self._head(entry, number) + _FOLDER.pack(*fields, self._add_xattrs(entry.xattrs))
        self.references[number - 1] = reference = self.inodes.add(data + b"".join(shortcuts))
        return reference, number, kind

    def _head(self, entry: Entry, number: int) -> bytes:
        kind, mode = _TYPES[stat.S_IFMT(entry.mode)] + _EXTENDED, stat.S_IMODE(entry.mode)
        return _INODE.pack(
            kind, mode, self.ids[entry.uid], self.ids[entry.gid], entry.mtime, number
        )

    def _add_xattrs(self, xattrs: tuple[tuple[bytes, bytes], ...]) -> int:
        if xattrs not in self._known_xattrs:
            data = b""
            for full_name, value in xattrs:
                namespace, _, name = full_name.partition(b".")
                data += _numbers("H", [_NAMESPACES[namespace], len(name)]) + name
                data += _numbers("I", [len(value)]) + value
            self._known_xattrs[xattrs] = len(self.xattr_sets)
            reference = self.xattrs.add(data)
            self.xattr_sets.append(struct.pack("<QII", reference, len(xattrs), len(data)))
        return self._known_xattrs[xattrs]


def _runs(listed: Sequence[tuple[bytes, _Written]]) -> list[tuple[bytes, bytes]]:
    """A folder's names, in runs whose inodes are in one block. Each comes with its first name."""
    runs: list[tuple[bytes, int, int, list[bytes]]] = []
    names: list[bytes] = []
    block = base = -1
    for name, (reference, number, kind) in listed:
        if reference >> 16 != block or len(names) == _MAX_RUN or abs(number - base) > 32767:
            runs.append((name, block := reference >> 16, base := number, names := []))
        names.append(_NAME.pack(reference & 0xFFFF, number - base, kind, len(name) - 1) + name)
    return [
        (first, _THREE.pack(len(names) - 1, block, base) + b"".join(names))
        for first, block, base, names in runs
    ]
