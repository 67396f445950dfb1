"""`guest.files`."""

import os
from collections.abc import Iterable
from typing import Any

from ...disk.pack import pack
from ...disk.unpack import Destination
from ...wire import files as wire
from ...wire.errors import LimitExceeded
from ...wire.units import parse_size
from ..jobs.commands import Text
from ..sources import Content, Source
from ..streams import AsyncStream
from ..tasks import Opening
from ..transport.link import Link, new_id
from . import transfers
from .listings import AsyncWatch, FileInfo, Listing, file_info
from .transfers import FileStream, Progress

MAX_READ = 1 << 30

User = str | int | None


def _name(user: User) -> str | None:
    return None if user is None else str(user)


class AsyncFiles:
    """Calls act as the default job user, or as `user`. A relative path starts at that home."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def stream(
        self, path: Text, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> AsyncStream[bytes]:
        """A file's content in pieces, so its size does not matter."""
        return FileStream(self._link, wire.Read(os.fsencode(path), _name(user), offset, length))

    async def read(
        self, path: Text, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> bytes:
        """A file, or `length` bytes of it from `offset`. Up to 1 GiB; `stream` has no limit."""
        content = bytearray()
        stream = FileStream(self._link, wire.Read(os.fsencode(path), _name(user), offset, length))
        async with stream:
            async for piece in stream:
                content += piece
                stated = stream.opened.size - offset if stream.opened and length is None else 0
                if max(stated, len(content)) > MAX_READ:
                    raise LimitExceeded(f"{os.fsdecode(path)} is over 1 GiB: stream or download it")
        return bytes(content)

    async def read_text(
        self, path: Text, encoding: str = "utf-8", errors: str = "strict", *, user: User = None
    ) -> str:
        return (await self.read(path, user=user)).decode(encoding, errors)

    async def write(
        self,
        path: Text,
        content: Content,
        *,
        mode: int | None = None,
        owner: User = None,
        append: bool = False,
        parents: bool = True,
        sync: bool = True,
        user: User = None,
    ) -> None:
        """Replace a file whole, or append to it. With `sync`, it is on disk when this returns."""
        call = wire.Write(
            id=new_id(),
            owner=self._link.owner,
            path=os.fsencode(path),
            user=_name(user),
            sync=sync,
            mode=mode,
            chown=_name(owner),
            append=append,
            parents=parents,
        )
        await transfers.upload(self._link, call, Source(content, gather=True), None)

    async def upload(
        self,
        source: Text,
        destination: Text,
        *,
        exclude: Iterable[str] = (),
        into: bool = False,
        parents: bool = True,
        follow: bool = True,
        sync: bool = True,
        progress: Progress | None = None,
        user: User = None,
    ) -> None:
        """Copy a file or a tree of the host's to the guest, with modes, times and links.

        If `destination` is a folder, a file goes into it. A folder merges with it or, with
        `into`, goes into it too. `follow` says whether `source` itself may be a symlink to go
        through. `progress` is called with the bytes sent so far.
        """
        path = os.fsencode(source)
        name = _basename(path)
        call = wire.Unpack(
            id=new_id(),
            owner=self._link.owner,
            path=os.fsencode(destination),
            user=_name(user),
            sync=sync,
            name=name,
            into=into and bool(name),
            parents=parents,
        )
        pieces = pack(path, _patterns(exclude), follow=follow)
        await transfers.upload_tree(self._link, call, pieces, progress)

    async def download(
        self,
        source: Text,
        destination: Text,
        *,
        exclude: Iterable[str] = (),
        into: bool = False,
        parents: bool = True,
        follow: bool = True,
        max_size: int | str | None = None,
        progress: Progress | None = None,
        user: User = None,
    ) -> None:
        """As `upload`, the other way. Whatever the guest sends, it stays in `destination`.

        Past `max_size`, or else nine tenths of the free space, it raises `LimitExceeded`.
        """
        call = wire.Pack(os.fsencode(source), _name(user), _patterns(exclude), follow)
        name = _basename(call.path)
        path = os.path.join(os.getcwdb(), os.fsencode(destination))
        to = Destination(path, name, into and bool(name), parents)
        limit = parse_size(max_size) if isinstance(max_size, str) else max_size
        await transfers.download(self._link, call, to, progress, limit)

    async def stat(self, path: Text, *, follow: bool = True, user: User = None) -> FileInfo:
        call = wire.Stat(os.fsencode(path), _name(user), follow)
        return file_info(await self._link.call(call))

    async def exists(self, path: Text, *, follow: bool = True, user: User = None) -> bool:
        try:
            await self.stat(path, follow=follow, user=user)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def list(
        self, path: Text = "~", *, depth: int | None = 1, user: User = None
    ) -> AsyncStream[FileInfo]:
        """A folder's entries, unsorted, to `depth` levels or, with None, all of them."""
        return Listing(self._link, wire.List(depth, path=os.fsencode(path), user=_name(user)))

    def glob(self, pattern: Text, *, user: User = None) -> AsyncStream[FileInfo]:
        """What matches a shell pattern, unsorted. `**` stands for any number of folders."""
        return Listing(self._link, wire.Glob(path=os.fsencode(pattern), user=_name(user)))

    def watch(
        self, path: Text, *, recursive: bool = True, user: User = None
    ) -> Opening[AsyncWatch]:
        """Changes in a folder. Every change made after this has returned is seen."""
        call = wire.Watch(os.fsencode(path), _name(user), recursive)
        return Opening(AsyncWatch(self._link, call)._open())

    async def mkdir(
        self,
        path: Text,
        *,
        mode: int | None = None,
        parents: bool = True,
        exist_ok: bool = True,
        user: User = None,
    ) -> None:
        await self._change(wire.Mkdir, path, user, mode=mode, parents=parents, exist_ok=exist_ok)

    async def remove(
        self, path: Text, *, recursive: bool = False, missing_ok: bool = False, user: User = None
    ) -> None:
        """A file, a symlink or an empty folder. With `recursive`, a whole tree."""
        await self._change(wire.Remove, path, user, recursive=recursive, missing_ok=missing_ok)

    async def rename(self, source: Text, destination: Text, *, user: User = None) -> None:
        """As `os.rename`, but also from one filesystem to another."""
        await self._change(wire.Rename, source, user, to=os.fsencode(destination))

    async def copy(self, source: Text, destination: Text, *, user: User = None) -> None:
        """A file or a tree within the guest, by the rules of `upload`."""
        await self._change(wire.Copy, source, user, to=os.fsencode(destination))

    async def symlink(self, target: Text, path: Text, *, user: User = None) -> None:
        """Make `path` a link to `target`."""
        await self._change(wire.Symlink, path, user, target=os.fsencode(target))

    async def chmod(self, path: Text, mode: int, *, user: User = None) -> None:
        await self._change(wire.SetAttributes, path, user, mode=mode)

    async def chown(self, path: Text, owner: str | int, *, user: User = None) -> None:
        """`owner` is USER, USER:GROUP or :GROUP, each a name or a number."""
        await self._change(wire.SetAttributes, path, user, chown=str(owner))

    async def set_times(
        self,
        path: Text,
        *,
        mtime_ns: int | None = None,
        atime_ns: int | None = None,
        user: User = None,
    ) -> None:
        await self._change(wire.SetAttributes, path, user, mtime_ns=mtime_ns, atime_ns=atime_ns)

    async def xattrs(self, path: Text, *, user: User = None) -> dict[str, bytes]:
        reply = await self._link.call(wire.GetXattrs(os.fsencode(path), _name(user)))
        return {os.fsdecode(name): value for name, value in reply.xattrs.items()}

    async def set_xattr(
        self, path: Text, name: str, value: bytes | None, *, user: User = None
    ) -> None:
        """A value of None removes the attribute."""
        await self._change(wire.SetAttributes, path, user, xattrs={os.fsencode(name): value})

    async def _change(
        self, kind: type[wire.PathChange], path: Text, user: User, **fields: Any
    ) -> None:
        call = kind(id=new_id(), path=os.fsencode(path), user=_name(user), **fields)
        await self._link.call(call)


def _patterns(exclude: Iterable[str]) -> list[bytes]:
    return [
        os.fsencode(pattern) for pattern in ([exclude] if isinstance(exclude, str) else exclude)
    ]


def _basename(path: bytes) -> bytes:
    """Empty for `x/.` and the like, which stand for a folder's content and not for its name."""
    name = os.path.basename(path.rstrip(b"/"))
    return b"" if name in (b".", b"..") or path.rstrip(b"/") == b"~" else name
