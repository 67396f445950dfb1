"""Uploads from the host. Each comes in parts, survives lost connections, and commits once."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

import trio
from msgspec import msgpack, structs

from vsock_rpc.wire.errors import (
    Conflict,
    Failure,
    GuestError,
    InvalidArgument,
    LimitExceeded,
    ProtocolError,
    from_failure,
    to_failure,
)
from vsock_rpc.wire.files import Upload

from ...linux.accounts import Account
from ...rpc.connection import Connection, stream_data
from ...rpc.ledger import Ledger, check_same_arguments, fingerprint_of
from ...rpc.resumable import ResumableInput
from .. import workers

MAX_UPLOADS = 512


class Sink(Protocol):
    """Where a stream goes. All of it runs in a worker thread."""

    def write(self, data: bytes) -> None: ...

    def commit(self) -> None: ...

    def close(self) -> None:
        """Free everything. What was not committed leaves no trace."""


class _Transfer:
    def __init__(
        self, call: Upload, fingerprint: int, open_sink: Callable[[Account], Sink]
    ) -> None:
        self.call = call
        self.fingerprint = fingerprint
        self.incoming = ResumableInput()
        self._open_sink = open_sink
        self._sink: Sink | None = None

    async def receive_part(self, part: Upload, connection: Connection) -> None:
        def receive_some(account: Account) -> bool:
            """Returns whether the part has ended. If not, the host is slow."""
            sink = self._sink = self._sink or self._open_sink(account)
            while frame := connection.receive_in_thread():
                workers.check_cancelled()
                if (data := stream_data(frame)) is None:
                    if not part.more:
                        _run_sink_step(sink.commit)
                        self._sink = None
                        sink.close()
                    return True
                data = self.incoming.skip_repeated(data)
                _run_sink_step(partial(sink.write, data))
                self.incoming.position += len(data)
            return False

        self.incoming.resume_at(part.offset)
        while not await workers.run_as(self.call.user, receive_some):
            await connection.wait_readable()

    def close(self) -> None:
        if self._sink:
            with suppress(OSError):
                self._sink.close()


class Uploads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._transfers: dict[str, _Transfer] = {}

    async def receive(
        self, call: Upload, connection: Connection, open_sink: Callable[[Account], Sink]
    ) -> None:
        fingerprint = fingerprint_of(structs.replace(call, age=0.0, offset=0, more=False))
        if transfer := self._find(call, fingerprint, open_sink):
            async with transfer.incoming.attempt():
                if call.id in self._transfers:  # Or the earlier attempt has just finished it.
                    await self._receive_part(transfer, call, connection)
        record = self._ledger.find(call.id, fingerprint, 0)
        if record and record.result:
            raise from_failure(msgpack.decode(record.result, type=Failure))

    async def abort(self, upload_id: str) -> None:
        if transfer := self._transfers.get(upload_id):
            await transfer.incoming.stop()
            if upload_id in self._transfers:
                await self._finish(transfer, Conflict("the upload was abandoned"))

    async def abort_owned(self, owner: str) -> None:
        for transfer in list(self._transfers.values()):
            if transfer.call.owner == owner:
                await self.abort(transfer.call.id)

    def _find(
        self, call: Upload, fingerprint: int, open_sink: Callable[[Account], Sink]
    ) -> _Transfer | None:
        if transfer := self._transfers.get(call.id):
            check_same_arguments(transfer.fingerprint, fingerprint, f"id {call.id!r} was used")
        elif not self._ledger.find(call.id, fingerprint, call.age):
            if len(self._transfers) >= MAX_UPLOADS:
                raise LimitExceeded(f"{MAX_UPLOADS} uploads are under way")
            transfer = self._transfers[call.id] = _Transfer(call, fingerprint, open_sink)
        return transfer

    async def _receive_part(
        self, transfer: _Transfer, call: Upload, connection: Connection
    ) -> None:
        try:
            await transfer.receive_part(call, connection)
        except ProtocolError:
            raise
        except (OSError, GuestError) as error:
            await self._finish(transfer, error)
        except (ValueError, OverflowError) as error:
            await self._finish(transfer, InvalidArgument(f"{call.method}: {error}"))
        else:
            if not call.more:
                await self._finish(transfer, None)

    async def _finish(self, transfer: _Transfer, error: OSError | GuestError | None) -> None:
        call = transfer.call
        del self._transfers[call.id]
        result = msgpack.encode(to_failure(error, call.method)) if error else b""
        self._ledger.record(call.id, transfer.fingerprint, result)
        if error:
            with trio.CancelScope(shield=True):
                await workers.run(transfer.close)


def _run_sink_step(step: Callable[[], None]) -> None:
    try:
        step()
    except ProtocolError as error:  # The content's fault, so sending it again cannot help.
        raise InvalidArgument(str(error)) from None
