"""The calls about files."""

from functools import partial

from vsock_rpc.wire import files as wire

from ..connection import Connection
from ..ledger import Ledger
from ..owners import Owners
from ..server import Handlers
from .downloads import send_batches
from .reading import read_batches
from .uploads import Uploads
from .workers import Workers
from .writing import FileSink


class FileService:
    def __init__(self, ledger: Ledger, owners: Owners) -> None:
        self._workers = Workers()
        self._uploads = Uploads(ledger, self._workers)
        self._owners = owners
        owners.cleanups.append(self._uploads.dismiss)

    def handlers(self) -> Handlers:
        return {wire.Read: self.read, wire.Write: self.write, wire.Abort: self.abort}

    async def read(self, call: wire.Read, connection: Connection) -> None:
        await send_batches(self._workers, connection, call.user, partial(read_batches, call))

    async def write(self, call: wire.Write, connection: Connection) -> None:
        self._owners.vouch(call.owner, connection)
        await self._uploads.receive(call, connection, partial(FileSink, call))

    async def abort(self, call: wire.Abort, connection: Connection) -> None:
        await self._uploads.abort(call.id)
