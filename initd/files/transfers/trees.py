"""Folders to and from the host, and copies within the guest."""

import errno
import os
import stat
import zlib
from contextlib import closing

from vsock_rpc.disk.pack import Pieces, pack
from vsock_rpc.disk.unpack import Destination, Unpacker
from vsock_rpc.wire import frames
from vsock_rpc.wire.errors import Conflict, os_error
from vsock_rpc.wire.files import Changes, Export, Pack, Unpack
from vsock_rpc.wire.frames import Kind

from ...linux import syscalls
from ...linux.accounts import Account, parse_owner
from ...threads import check_cancelled
from .downloads import Batches

_BATCH = 1 << 20


class TreeSink(Unpacker):
    def __init__(self, call: Unpack, account: Account) -> None:
        to = Destination(account.resolve(call.path), call.name, call.into, call.parents)
        owner = parse_owner(call.chown) if call.chown else None
        super().__init__(to, mode_mask=0o7777, sync=_sync if call.sync else None, owner=owner)


def pack_batches(call: Pack, account: Account) -> Batches:
    path = account.resolve(call.path)
    return resumable(call, path, pack(path, call.exclude, follow=call.follow, holes=call.holes))


def resumable(call: Pack | Export | Changes, path: bytes, pieces: Pieces) -> Batches:
    """To resume, the stream is made again, and must begin as it did before."""
    skip, crc = call.offset, 0
    batch: list[bytes] = []
    size = 0
    with closing(pieces):
        for piece in pieces:
            if skip:
                check_cancelled()
                seen, piece = piece[:skip], piece[skip:]
                skip, crc = skip - len(seen), zlib.crc32(seen, crc)
                if not skip and crc != call.crc:
                    break
            batch.append(piece)
            if (size := size + len(piece)) >= _BATCH:
                yield _data(batch, size)
                batch, size = [], 0
    if skip or crc != call.crc:
        raise Conflict(f"{os.fsdecode(path)} changed while it was being read")
    yield _data(batch, size)


def copy(source: bytes, target: bytes, *, follow: bool = True) -> None:
    """With modes and times. A folder merges into one that is there."""
    real_source, real_target = os.path.realpath(source), os.path.realpath(target)
    is_folder = stat.S_ISDIR(os.stat(source, follow_symlinks=follow).st_mode)
    if is_folder and os.path.commonpath([real_source, real_target]) == real_source:
        raise os_error(errno.EINVAL, "copy", source, "Cannot copy a folder into itself")
    # The copy is the caller's, so a set-id bit would lend out other rights than it did.
    to = Destination(target, os.path.basename(source))
    with closing(Unpacker(to, mode_mask=0o1777, sync=_sync)) as unpacker:
        with closing(pack(source, follow=follow)) as pieces:
            for piece in pieces:
                check_cancelled()
                unpacker.write(piece)
        unpacker.commit()


def _data(pieces: list[bytes], size: int) -> list[bytes]:
    return [frames.header(Kind.DATA, size), *(pieces if len(pieces) < 16 else [b"".join(pieces)])]


def _sync(folder: int) -> None:
    with syscalls.own_ids():
        fd = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        syscalls.sync_filesystem(fd)
    finally:
        os.close(fd)
