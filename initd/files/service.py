"""The calls about files."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from vsock_rpc.wire import files as wire

from ..linux import fds, syscalls
from ..linux.accounts import Account
from ..rpc.connection import Connection
from ..rpc.ledger import Ledger
from ..rpc.owners import Owners
from ..rpc.server import Handler, Handlers
from . import changes, listing, workers
from .transfers import export, trees
from .transfers.downloads import Batches, send_batches
from .transfers.reading import read_batches
from .transfers.uploads import Sink, Uploads
from .transfers.writing import FileSink
from .watching import Watcher


class FileService:
    def __init__(self, ledger: Ledger, owners: Owners) -> None:
        self._uploads = Uploads(ledger)
        self._owners = owners
        owners.cleanups.append(self._uploads.abort_owned)

    def handlers(self) -> Handlers:
        return {
            wire.Read: self._download(read_batches),
            wire.Pack: self._download(trees.pack_batches),
            wire.List: self._download(listing.list_batches),
            wire.Glob: self._download(listing.glob_batches),
            wire.Write: self._upload(FileSink),
            wire.Unpack: self._upload(trees.TreeSink),
            wire.Stat: self._short(_stat),
            wire.GetXattrs: self._short(_xattrs),
            wire.Mkdir: self._short(changes.mkdir),
            wire.Remove: self._short(changes.remove),
            wire.Rename: self._short(changes.rename),
            wire.Copy: self._short(changes.copy),
            wire.Symlink: self._short(changes.symlink),
            wire.SetAttributes: self._short(changes.set_attributes),
            wire.Export: self.export,
            wire.Abort: lambda call, connection: self._uploads.abort(call.id),
            wire.Watch: self.watch,
        }

    async def export(self, call: wire.Export, connection: Connection) -> None:
        def start(_: Account) -> Batches:
            return trees.resumable(call, b"/", export.root_tar())

        await send_batches(connection, "0:0", start)

    async def watch(self, call: wire.Watch, connection: Connection) -> None:
        fd = syscalls.inotify_init()
        try:
            watcher = await workers.run_as(
                call.user,
                lambda user: Watcher(fd, user.resolve(call.path), recursive=call.recursive),
            )
            await connection.send_event(wire.Events([]))
            async with connection.cancel_on_disconnect():
                while not watcher.ended:
                    await trio.lowlevel.wait_readable(fd)
                    await send_batches(connection, call.user, lambda _: watcher.batches())
        finally:
            fds.close(fd)

    def _short(self, work: Callable[[Any, Account], object]) -> Handler:
        return lambda call, connection: workers.run_as(call.user, partial(work, call))

    def _download(self, batches: Callable[[Any, Account], Batches]) -> Handler:
        return lambda call, connection: send_batches(connection, call.user, partial(batches, call))

    def _upload(self, sink: Callable[[Any, Account], Sink]) -> Handler:
        async def receive(call: wire.Upload, connection: Connection) -> None:
            self._owners.add_connection(call.owner, connection)
            await self._uploads.receive(call, connection, partial(sink, call))

        return receive


def _stat(call: wire.Stat, account: Account) -> wire.Status:
    return listing.describe(account.resolve(call.path), follow=call.follow)


def _xattrs(call: wire.GetXattrs, account: Account) -> wire.Xattrs:
    path = account.resolve(call.path)
    return wire.Xattrs({os.fsencode(name): os.getxattr(path, name) for name in os.listxattr(path)})
