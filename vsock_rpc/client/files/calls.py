"""`guest.files`."""

import os
from collections.abc import Iterable
from typing import TypedDict

from ...disk.pack import pack
from ...disk.unpack import Destination
from ...wire import files as wire
from ...wire.errors import LimitExceeded, Unsupported
from ...wire.units import parse_size
from ..arguments import Text, User
from ..sources import Content, Source
from ..streams import AsyncStream
from ..tasks import Opening
from ..transport.link import Link, new_id
from . import transfers
from .expecting import Expect, Expectation
from .listings import AsyncWatch, FileInfo, Listing, file_info
from .transfers import FileStream, Progress

MAX_READ = 1 << 30


def _name(user: User) -> str | None:
    return None if user is None else str(user)


class AsyncFiles:
    """The guest's files, as `guest.files`.

    Each call acts as the default user for jobs, or as `user`. `~` is that user's home, and a
    relative path starts where a job does. A failure raises the matching `OSError`, with the path
    in `filename`. A call takes effect once, even across lost connections; a read whose source
    changed meanwhile raises `Conflict`. A change that is cancelled may still take effect.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._link.address}>"

    def stream(
        self, path: Text, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> AsyncStream[bytes]:
        """Iterate over a file of any size in pieces, from `offset`, for up to `length` bytes."""
        return FileStream(self._link, wire.Read(os.fsencode(path), _name(user), offset, length))

    async def read(
        self, path: Text, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> bytes:
        """Return a file's content, or up to `length` bytes of it from `offset`.

        Raises `LimitExceeded` past 1 GiB. `stream` and `download` take larger files.
        """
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
        """Return a file's content as text. `encoding` and `errors` are as for `bytes.decode`."""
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
        """Replace a file with `content`, which is bytes, text, an open file or an iterator.

        The file is replaced in one step, so a failure or a cancel leaves the old content or the
        new. With `append` it is written in place, and a part may be left. `mode` and `owner` set
        the file's permissions and owner, and `parents` makes missing folders. With `sync`, the
        file is on disk when this returns.
        """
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
        owner: User = None,
        progress: Progress | None = None,
        user: User = None,
    ) -> None:
        """Copy a file or a tree from the host to the guest, with modes, times and links.

        If `destination` is a folder, a file goes into it. A folder merges with it or, with
        `into`, goes into it too. `exclude` has shell patterns to leave out, `parents` makes
        missing folders, and `follow` resolves `source` if it is a symlink. `progress` is called
        with the bytes sent so far. With `sync`, all is on disk when this returns. `owner`, as
        USER[:GROUP], gets all that is made.

        After a failure or a cancel, some files may have been copied, each of them whole.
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
            chown=_name(owner),
        )
        capabilities = await transfers.capabilities_now(self._link)
        if owner is not None and "chown" not in capabilities:
            raise Unsupported("this guest was booted by an older keelvm, and takes no owner here")
        pieces = pack(path, _patterns(exclude), follow=follow, holes="holes" in capabilities)
        await transfers.upload_tree(self._link, call, pieces, progress)

    async def download(
        self,
        source: Text,
        destination: Text,
        *,
        expect: Expect | None = None,
        exclude: Iterable[str] = (),
        into: bool = False,
        parents: bool = True,
        follow: bool = True,
        outside_links: bool = False,
        max_size: int | str | None = None,
        progress: Progress | None = None,
        user: User = None,
    ) -> None:
        """Copy a file or a tree from the guest to the host, by the rules of `upload`.

        `expect` is "file" or "dir". If `source` is anything else, or `destination` is a symlink,
        this raises `OSError` and changes nothing. So it does for a folder that would merge with
        `destination`, unless `expect` is "dir" or `source` ends in "/.".

        Git's data is not written into a folder that exists. Nor, without `outside_links`, is a
        symlink that may lead out of the copy. Then the rest is copied, and `PermissionError`
        names what was left out.

        Whatever the guest sends, nothing is written outside `destination`. Raises `LimitExceeded`
        past `max_size` (bytes, or like "2G"), by default nine tenths of the free space.
        """
        call = wire.Pack(os.fsencode(source), _name(user), _patterns(exclude), follow, holes=True)
        name = _basename(call.path)
        path = os.path.join(os.getcwdb(), os.fsencode(destination))
        to = Destination(path, name, into and bool(name), parents)
        limit = parse_size(max_size) if isinstance(max_size, str) else max_size
        expectation = Expectation(expect, call.path, to, outside_links=outside_links)
        await transfers.download(self._link, call, to, progress, limit, expectation)

    async def stat(self, path: Text, *, follow: bool = True, user: User = None) -> FileInfo:
        """Describe a path. Without `follow`, describe a symlink itself and not its target."""
        call = wire.Stat(os.fsencode(path), _name(user), follow)
        return file_info(await self._link.call(call))

    async def exists(self, path: Text, *, follow: bool = True, user: User = None) -> bool:
        """Return whether a path exists. Without `follow`, a dangling symlink does too."""
        try:
            await self.stat(path, follow=follow, user=user)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def list(
        self, path: Text = "~", *, depth: int | None = 1, user: User = None
    ) -> AsyncStream[FileInfo]:
        """Iterate over a folder's entries, unsorted, to `depth` levels or, with None, to all."""
        return Listing(self._link, wire.List(depth, path=os.fsencode(path), user=_name(user)))

    def glob(self, pattern: Text, *, user: User = None) -> AsyncStream[FileInfo]:
        """Iterate over what matches a shell pattern, unsorted. `**` is any number of folders."""
        return Listing(self._link, wire.Glob(path=os.fsencode(pattern), user=_name(user)))

    def watch(
        self, path: Text, *, recursive: bool = True, user: User = None
    ) -> Opening[AsyncWatch]:
        """Watch a folder for changes, and its subfolders too if `recursive`.

        Every change that is made once the watch is open is reported. Close it when done.
        """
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
        """Make a folder with `mode` and, with `parents`, the folders that lead to it.

        Without `exist_ok`, raises `FileExistsError` if it is already there.
        """
        call = wire.Mkdir(**_change(path, user), mode=mode, parents=parents, exist_ok=exist_ok)
        await self._link.call(call)

    async def remove(
        self, path: Text, *, recursive: bool = False, missing_ok: bool = False, user: User = None
    ) -> None:
        """Remove a file, a symlink or an empty folder or, with `recursive`, a whole tree.

        Without `missing_ok`, raises `FileNotFoundError` if it is not there.
        """
        call = wire.Remove(**_change(path, user), recursive=recursive, missing_ok=missing_ok)
        await self._link.call(call)

    async def rename(self, source: Text, destination: Text, *, user: User = None) -> None:
        """Move a file or a tree as `os.rename` does, but also between filesystems."""
        call = wire.Rename(**_change(source, user), to=os.fsencode(destination))
        await self._link.call(call)

    async def copy(self, source: Text, destination: Text, *, user: User = None) -> None:
        """Copy a file or a tree within the guest, by the rules of `upload`."""
        call = wire.Copy(**_change(source, user), to=os.fsencode(destination))
        await self._link.call(call)

    async def symlink(self, target: Text, path: Text, *, user: User = None) -> None:
        """Make `path` a symbolic link to `target`."""
        call = wire.Symlink(**_change(path, user), target=os.fsencode(target))
        await self._link.call(call)

    async def chmod(self, path: Text, mode: int, *, user: User = None) -> None:
        """Set a path's permission bits, such as 0o644."""
        call = wire.SetAttributes(**_change(path, user), mode=mode)
        await self._link.call(call)

    async def chown(self, path: Text, owner: str | int, *, user: User = None) -> None:
        """Set a path's owner to USER, USER:GROUP or :GROUP, each a name or a number.

        Raises `UnknownUser` for a name that the guest does not have.
        """
        call = wire.SetAttributes(**_change(path, user), chown=str(owner))
        await self._link.call(call)

    async def set_times(
        self,
        path: Text,
        *,
        mtime_ns: int | None = None,
        atime_ns: int | None = None,
        user: User = None,
    ) -> None:
        """Set the modification and access times, in nanoseconds since 1970. None keeps one."""
        call = wire.SetAttributes(**_change(path, user), mtime_ns=mtime_ns, atime_ns=atime_ns)
        await self._link.call(call)

    async def xattrs(self, path: Text, *, user: User = None) -> dict[str, bytes]:
        """Return a path's extended attributes, by name."""
        reply = await self._link.call(wire.GetXattrs(os.fsencode(path), _name(user)))
        return {os.fsdecode(name): value for name, value in reply.xattrs.items()}

    async def set_xattr(
        self, path: Text, name: str, value: bytes | None, *, user: User = None
    ) -> None:
        """Set one extended attribute or, if `value` is None, remove it."""
        call = wire.SetAttributes(**_change(path, user), xattrs={os.fsencode(name): value})
        await self._link.call(call)


class _PathFields(TypedDict):
    id: str
    path: bytes
    user: str | None


def _change(path: Text, user: User) -> _PathFields:
    """The fields that every `PathChange` has."""
    return {"id": new_id(), "path": os.fsencode(path), "user": _name(user)}


def _patterns(exclude: Iterable[str]) -> list[bytes]:
    return [
        os.fsencode(pattern) for pattern in ([exclude] if isinstance(exclude, str) else exclude)
    ]


def _basename(path: bytes) -> bytes:
    """Empty for `x/.` and the like, which stand for a folder's content and not for its name."""
    name = os.path.basename(path.rstrip(b"/"))
    return b"" if name in (b".", b"..") or path.rstrip(b"/") == b"~" else name
