"""The calls about files."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from vsock_rpc.disk.pack import Pieces
from vsock_rpc.wire import files as wire

from ..linux import syscalls
from ..linux.accounts import Account, run_as
from ..rpc.connection import Connection
from ..rpc.ledger import Ledger
from ..rpc.owners import Owners
from ..rpc.server import Handler, Handlers
from . import changes, comparing, listing
from .transfers import export, trees
from .transfers.downloads import Batches, send_batches
from .transfers.reading import read_batches
from .transfers.uploads import Uploads
from .watching import Watcher


def handlers(ledger: Ledger, owners: Owners, layers: comparing.Layers | None) -> Handlers:
    uploads = Uploads(ledger, owners)
    return {
        wire.Read: _download(read_batches),
        wire.Pack: _download(trees.pack_batches),
        wire.List: _download(listing.list_batches),
        wire.Glob: _download(listing.glob_batches),
        wire.Write: uploads.receive,
        wire.Unpack: uploads.receive,
        wire.Stat: _short(_stat),
        wire.GetXattrs: _short(_xattrs),
        wire.Mkdir: _short(changes.mkdir),
        wire.Remove: _short(changes.remove),
        wire.Rename: _short(changes.rename),
        wire.Copy: _short(changes.copy),
        wire.Symlink: _short(changes.symlink),
        wire.SetAttributes: _short(changes.set_attributes),
        wire.Export: _of_root(export.root_tar),
        wire.Changes: _of_root(partial(comparing.changes, layers)),
        wire.Abort: lambda call, connection: uploads.abort(call.id),
        wire.Watch: _watch,
    }


def _short(work: Callable[[Any, Account], object]) -> Handler:
    return lambda call, connection: run_as(call.user, partial(work, call))


def _download(batches: Callable[[Any, Account], Batches]) -> Handler:
    return lambda call, connection: send_batches(connection, call.user, partial(batches, call))


def _of_root(pieces: Callable[[], Pieces]) -> Handler:
    return lambda call, connection: send_batches(
        connection, "0:0", lambda _: trees.resumable(call, b"/", pieces())
    )


async def _watch(call: wire.Watch, connection: Connection) -> None:
    fd = syscalls.inotify_init()
    try:
        watcher = await run_as(call.user, partial(Watcher, fd, call))
        await connection.send_event(wire.Events([]))
        async with connection.cancel_on_disconnect():
            while not watcher.ended:
                await trio.lowlevel.wait_readable(fd)
                await send_batches(connection, call.user, lambda _: watcher.batches())
                await connection.send()
    finally:
        os.close(fd)


def _stat(call: wire.Stat, account: Account) -> wire.Status:
    return listing.describe(account.resolve(call.path), follow=call.follow)


def _xattrs(call: wire.GetXattrs, account: Account) -> wire.Xattrs:
    path = account.resolve(call.path)
    return wire.Xattrs({os.fsencode(name): os.getxattr(path, name) for name in os.listxattr(path)})
