"""Accepting connections and dispatching their calls."""

import gc
import select
import signal
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import trio

from vsock_rpc.wire import errors, files, frames
from vsock_rpc.wire.base import Call, Change, Empty, Hello
from vsock_rpc.wire.errors import Conflict, GuestError, ProtocolError, Unsupported
from vsock_rpc.wire.frames import Kind
from vsock_rpc.wire.jobs import Record, Start, Stdin
from vsock_rpc.wire.system import Ping

from .. import console, threads
from ..linux import syscalls
from ..tasks import Tasks
from .activity import Activity
from .connection import Connection, Disconnected
from .ledger import Ledger

# Just under Firecracker's 1,023, past which a connection is dropped with no reason given.
MAX_CONNECTIONS = 1000

# These are written so that a call thread may run them. All others move to the loop first.
_THREADED = {Ping, Start, files.Read, files.Write, files.Pack, files.Unpack, files.List, files.Stat}
_THREADED |= {Record, Stdin}
_THREADED |= {files.GetXattrs, files.Mkdir, files.Remove, files.Symlink, files.SetAttributes}
_QUIET_SECONDS = 1
_EMPTY_REPLY = frames.encode(Kind.REPLY, Empty())
_NEXT_CALL = select.EPOLLIN | select.EPOLLONESHOT

# A handler returns its reply, or None for an empty one, or a whole last frame as bytes.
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
        self._open: dict[int, Connection] = {}
        self._between_calls = select.epoll()

    async def accept_forever(self, listener: socket.socket) -> None:
        for _ in range(threads.COUNT):
            self._tasks.repeat_in_thread(lambda: self._between_calls.poll(-1, 1), self._serve)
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
                self._greet(sock)

    def _greet(self, sock: socket.socket) -> None:
        """A new socket has room for the first frame."""
        with suppress(OSError):
            if len(self._open) < MAX_CONNECTIONS:
                sock.send(frames.encode(Kind.HELLO, self._hello()))
                self._between_calls.register(sock, _NEXT_CALL)
                self._open[sock.fileno()] = Connection(sock)
                return
            refusal = errors.LimitExceeded(f"the guest has {MAX_CONNECTIONS} connections open")
            sock.send(error_frame(refusal))
        sock.close()

    async def _serve(self, events: list[tuple[int, int]]) -> None:
        """Answer what has arrived on one connection, and give that back to the call threads."""
        connection = self._open[events[0][0]]
        try:
            connection.receive_some()
            while frame := connection.next_frame():
                kind, body = frame
                if kind is Kind.CALL:
                    await connection.send(await self._answer(body, connection))
                elif kind not in (Kind.ACK, Kind.DATA, Kind.END):  # These may trail their call.
                    raise ProtocolError(f"{kind.name} frame from the host")
            self._between_calls.modify(connection, _NEXT_CALL)
        except Exception as error:
            del self._open[connection.fileno()]
            connection.close()
            if not self._open:
                trim_heap()
            if not isinstance(error, Disconnected | ProtocolError):
                raise

    async def _answer(self, body: bytes, connection: Connection) -> bytes:
        method = frames.decode(body, _Envelope).method
        try:
            if method not in self._calls:
                raise Unsupported(f"the guest has no method {method[:64]!r}")
            call = msgspec.msgpack.decode(body, type=self._calls[method])
            if type(call) not in _THREADED:
                await threads.to_loop()
            # A repeated start must go on to stream output, so the job table deduplicates it.
            if isinstance(call, Change) and not isinstance(call, Start):
                return await self._ledger.once(call, partial(self._run, call, connection))
        except (UnicodeDecodeError, msgspec.DecodeError, Unsupported, Conflict) as error:
            return error_frame(error, method)
        return await self._run(call, connection)

    async def _run(self, call: Call, connection: Connection) -> bytes:
        self._activity.begin_call(call, connection)
        try:
            result = await self._handlers[type(call)](call, connection) or _EMPTY_REPLY
            return result if isinstance(result, bytes) else frames.encode(Kind.REPLY, result)
        except (Disconnected, ProtocolError):
            raise
        except Exception as error:
            return error_frame(error, call.method)
        finally:
            connection.on_traffic = None
            self._activity.end(connection)
            if not isinstance(call, Ping) or call.release:  # A keep-alive frees nothing.
                signal.alarm(_QUIET_SECONDS)  # Its handler trims the heap.


def trim_heap() -> None:
    gc.collect()  # A failed call leaves cycles, which hold its buffers.
    syscalls.return_free_memory()


def error_frame(error: Exception, method: str = "") -> bytes:
    if isinstance(error, OSError | GuestError):
        return frames.encode(Kind.ERROR, errors.to_failure(error, method))
    if isinstance(error, ValueError | OverflowError | msgspec.DecodeError):  # As for a NUL byte.
        return error_frame(errors.InvalidArgument(f"{method}: {error}"))
    console.log_bug(error)
    return error_frame(GuestError(f"internal error in {method}: {error!r}"))
