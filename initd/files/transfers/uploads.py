"""Uploads from the host. Each comes in parts, survives lost connections, and commits once."""

from contextlib import suppress
from functools import partial

from msgspec import structs

from vsock_rpc.wire.errors import Conflict, InvalidArgument, LimitExceeded, ProtocolError
from vsock_rpc.wire.files import Unpack, Write

from ... import threads
from ...linux.accounts import Account, run_as
from ...rpc.connection import Connection, Disconnected, stream_data
from ...rpc.ledger import Ledger, check_same_arguments, fingerprint_of
from ...rpc.owners import Owners
from ...rpc.resumable import ResumableInput
from ...rpc.server import error_frame
from .trees import TreeSink
from .writing import FileSink

MAX_UPLOADS = 512

Upload = Write | Unpack


class _Transfer(ResumableInput):
    def __init__(self, call: Upload, fingerprint: int) -> None:
        super().__init__()
        self.call = call
        self.fingerprint = fingerprint
        self.sink: FileSink | TreeSink | None = None

    def receive_some(self, part: Upload, connection: Connection, account: Account) -> bool:
        """In a thread. Returns whether the part has ended. If not, the host is slow."""
        if not self.sink:
            self.sink = (
                FileSink(part, account) if isinstance(part, Write) else TreeSink(part, account)
            )
        while frame := connection.receive_in_thread():
            data = stream_data(frame)
            try:
                if data is None:
                    if not part.more:
                        self.sink.commit()
                        self.sink.close()
                    return True
                self.sink.write(data := self.skip_repeated(data))
                self.position += len(data)
            except ProtocolError as error:  # The content's fault, so sending it again cannot help.
                raise InvalidArgument(str(error)) from None
        return False


class Uploads:
    def __init__(self, ledger: Ledger, owners: Owners) -> None:
        self._ledger = ledger
        self._owners = owners
        self._transfers: dict[str, _Transfer] = {}
        owners.cleanups.append(self._abort_owned)

    async def receive(self, call: Upload, connection: Connection) -> bytes | None:
        self._owners.add_connection(call.owner, connection)
        fingerprint = fingerprint_of(structs.replace(call, age=0.0, offset=0, more=False))
        if transfer := self._transfers.get(call.id):
            check_same_arguments(transfer.fingerprint, fingerprint, f"id {call.id!r} was used")
        elif not self._ledger.find(call.id, fingerprint, call.age):
            if len(self._transfers) >= MAX_UPLOADS:
                raise LimitExceeded(f"{MAX_UPLOADS} uploads are under way")
            transfer = self._transfers[call.id] = _Transfer(call, fingerprint)
        if transfer:
            await transfer.attempt(connection, partial(self._receive_part, call, connection))
        record = self._ledger.find(call.id, fingerprint, 0)
        return record.result if record else None

    async def abort(self, upload_id: str) -> None:
        if transfer := self._transfers.get(upload_id):
            abandoned = Conflict("the upload was abandoned")
            await transfer.attempt(None, partial(self._finish, upload_id, abandoned))

    async def _abort_owned(self, owner: str) -> None:
        for transfer in list(self._transfers.values()):
            if transfer.call.owner == owner:
                await self.abort(transfer.call.id)

    async def _receive_part(self, call: Upload, connection: Connection) -> None:
        if not (transfer := self._transfers.get(call.id)):
            return  # The earlier attempt has just finished it.
        try:
            transfer.resume_at(call.offset)
            while not await run_as(call.user, partial(transfer.receive_some, call, connection)):
                await connection.wait_readable()
        except (Disconnected, ProtocolError):
            raise
        except Exception as error:
            await self._finish(call.id, error)
        else:
            if not call.more:
                await self._finish(call.id, None)

    async def _finish(self, upload_id: str, error: Exception | None) -> None:
        if transfer := self._transfers.pop(upload_id, None):
            result = error_frame(error, transfer.call.method) if error else b""
            self._ledger.record(upload_id, transfer.fingerprint, result)
            if error and transfer.sink:
                with suppress(OSError):
                    await threads.run(transfer.sink.close)
