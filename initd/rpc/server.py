"""Accepting connections and dispatching their calls."""

import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire.base import Call, Change, Empty, Hello
from vsock_rpc.wire.errors import (
    GuestError,
    InvalidArgument,
    LimitExceeded,
    ProtocolError,
    Unsupported,
    to_failure,
)
from vsock_rpc.wire.frames import Kind
from vsock_rpc.wire.jobs import Start
from vsock_rpc.wire.system import Ping

from .. import console
from ..tasks import Tasks
from . import heap
from .activity import Activity
from .connection import Connection, Disconnected
from .ledger import Ledger

# Just under Firecracker's 1,023, past which a connection is dropped with no reason given.
MAX_CONNECTIONS = 1000

Handler = Callable[[Any, Connection], Awaitable[object]]
Handlers = Mapping[type[Call], Handler]


class _Envelope(msgspec.Struct):
    method: str


class Server:
    def __init__(
        self,
        tasks: Tasks,
        ledger: Ledger,
        hello: Callable[[], Hello],
        activity: Activity,
        handlers: Handlers,
    ) -> None:
        """`hello` makes each connection's first frame, which changes when the VM is forked."""
        self._activity = activity
        self._tasks = tasks
        self._ledger = ledger
        self._hello = hello
        self._handlers = handlers
        self._calls = {call.__struct_config__.tag: call for call in handlers}
        self._open = 0
        self._trimmer = heap.Trimmer(tasks)

    async def accept_forever(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                sock, peer = listener.accept()
            except OSError:
                await trio.sleep(0.05)  # Out of descriptors or memory, or the peer gave up.
                continue
            # Over vsock loopback, any process in the guest could reach a root RPC.
            if listener.family == socket.AF_VSOCK and peer[0] != socket.VMADDR_CID_HOST:
                sock.close()
            else:
                self._tasks.start(self._serve, Connection(sock))

    async def _serve(self, connection: Connection) -> None:
        self._open += 1
        try:
            if self._open > MAX_CONNECTIONS:
                refusal = LimitExceeded(f"the guest has {MAX_CONNECTIONS} connections open")
                await connection.send(_error_frame(refusal))
                return
            await connection.send(frames.encode(Kind.HELLO, self._hello()))
            while True:
                kind, body = await connection.receive()
                if kind is Kind.CALL:
                    await connection.send(await self._answer(body, connection))
                elif kind not in (Kind.ACK, Kind.DATA, Kind.END):  # These may trail their call.
                    raise ProtocolError(f"{kind.name} frame from the host")
        except (Disconnected, ProtocolError):
            pass
        finally:
            self._open -= 1
            connection.close()
            if not self._open:
                heap.trim()

    async def _answer(self, body: bytes, connection: Connection) -> bytes:
        method = frames.decode(body, _Envelope).method
        try:
            if method not in self._calls:
                raise Unsupported(f"the guest has no method {method[:64]!r}")
            call = msgspec.msgpack.decode(body, type=self._calls[method])
            work = partial(self._run, call, connection)
            # A repeated start must go on to stream output, so the job table deduplicates it.
            if isinstance(call, Change) and not isinstance(call, Start):
                return await self._ledger.once(call, work)
            return await work()
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return _error_frame(InvalidArgument(f"{method}: {error}"))
        except ProtocolError:
            raise
        except GuestError as error:
            return _error_frame(error)

    async def _run(self, call: Call, connection: Connection) -> bytes:
        try:
            with self._activity.during(call, connection):
                result = await self._handlers[type(call)](call, connection)
            return frames.encode(Kind.REPLY, Empty() if result is None else result)
        except (Disconnected, ProtocolError):
            raise
        except (OSError, GuestError) as error:
            return _error_frame(error, call.method)
        except (ValueError, OverflowError) as error:  # How `os` refuses a NUL or a huge number.
            return _error_frame(InvalidArgument(f"{call.method}: {error}"))
        except Exception as error:
            console.log_bug(error)
            return _error_frame(GuestError(f"internal error in {call.method}: {error!r}"))
        finally:
            if not isinstance(call, Ping) or call.release:  # A keep-alive frees nothing.
                self._trimmer.trim_when_quiet()


def _error_frame(error: OSError | GuestError, operation: str = "") -> bytes:
    return frames.encode(Kind.ERROR, to_failure(error, operation))
