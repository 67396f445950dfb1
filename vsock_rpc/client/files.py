"""`guest.files`."""

import os

from ..wire import files as wire
from ..wire.errors import LimitExceeded
from . import transfers
from .commands import Text
from .link import Link, new_id
from .sources import Content, Source
from .streams import AsyncStream
from .transfers import FileStream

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
