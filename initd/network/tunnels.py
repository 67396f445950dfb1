"""Tunnels between a host connection and a socket in the guest, with no NIC."""

import errno
import select
import socket
import struct
from collections.abc import Callable, Set
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import trio

from vsock_rpc.wire import frames
from vsock_rpc.wire import tunnels as wire
from vsock_rpc.wire.base import Empty, Message
from vsock_rpc.wire.errors import Conflict, LimitExceeded, ProtocolError, os_error
from vsock_rpc.wire.frames import Kind

from ..rpc.connection import Connection, Disconnected, stream_data
from ..rpc.owners import Owners
from ..rpc.server import Handlers
from ..tasks import helper_tasks

MAX_LISTENERS = 256

_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_PIECE = 256 << 10

Socket = trio.socket.SocketType
Describe = Callable[[socket.socket], Message]  # Makes the event for an accepted connection.


class _Listener(NamedTuple):
    owner: str | None
    port: int
    sockets: dict[int, socket.socket]
    ready: select.epoll  # Readable when any socket is.
    accept_lock: trio.Lock
    describe: Describe

    def close(self) -> None:
        for sock in self.sockets.values():
            sock.close()
        self.ready.close()


class TunnelService:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._listeners: dict[str, _Listener] = {}
        owners.cleanups.append(self._close_owned)

    def handlers(self) -> Handlers:
        return {
            wire.Connect: self.connect,
            wire.Listen: self.listen,
            wire.Accept: self.accept,
            wire.Unlisten: self.unlisten,
        }

    async def connect(self, call: wire.Connect, connection: Connection) -> None:
        with await _dial(call) as sock:
            await _relay(sock, connection, Empty())

    async def listen(self, call: wire.Listen, connection: Connection) -> wire.Listening:
        self._owners.add_connection(call.owner, connection)
        for name, other in list(self._listeners.items()):
            if other.owner and other.port == call.port and not self._owners.is_present(other.owner):
                self._close(name)  # Most likely this same program, killed and started again.
        if len(self._listeners) >= MAX_LISTENERS:
            raise LimitExceeded(f"{MAX_LISTENERS} guest ports already lead to the host")
        listener = self._listeners[call.id] = _listen(call.owner, call.port)
        return wire.Listening(listener.port)

    def add_listener(self, name: str, describe: Describe) -> Callable[[str, Set[int]], None]:
        """One with no owner, so that connections queue while the host is away.

        The host can wait on it at once. The result sets its address and its ports.
        """
        listener = self._listeners[name] = _Listener(
            None, 0, {}, select.epoll(), trio.Lock(), describe
        )
        return partial(_set_ports, listener)

    async def accept(self, call: wire.Accept, connection: Connection) -> None:
        try:
            listener = self._listeners[call.listener]
            self._owners.add_connection(listener.owner, connection)
            async with connection.cancel_on_disconnect(), listener.accept_lock:
                sock = await _accept(listener)
        except (KeyError, trio.ClosedResourceError):
            raise Conflict("that listener is closed") from None
        event = listener.describe(sock)
        with trio.socket.from_stdlib_socket(sock) as accepted:
            await _relay(accepted, connection, event)

    async def unlisten(self, call: wire.Unlisten, connection: Connection) -> None:
        if call.listener != wire.EGRESS:
            self._close(call.listener)

    async def _close_owned(self, owner: str) -> None:
        for name, listener in list(self._listeners.items()):
            if listener.owner == owner:
                self._close(name)

    def _close(self, name: str) -> None:
        if listener := self._listeners.pop(name, None):
            trio.lowlevel.notify_closing(listener.ready)
            listener.close()


async def _dial(call: wire.Connect) -> Socket:
    targets: list[tuple[int, bytes | tuple[str, int]]]
    if call.path is None:
        targets = [(family, (host, call.port)) for family, host in _LOOPBACKS]
    else:
        targets = [(socket.AF_UNIX, call.path)]
    codes = []
    for family, address in targets:
        try:
            with ExitStack() as failed:
                sock = failed.enter_context(trio.socket.socket(family))
                await sock.connect(address)
                failed.pop_all()
                return sock
        except OSError as error:
            codes.append(error.errno or errno.EINVAL)
    raise os_error(codes[0], "connect", call.path or f"localhost:{call.port}")


def _listen(owner: str, port: int) -> _Listener:
    listener = _Listener(owner, 0, {}, select.epoll(), trio.Lock(), lambda _: Empty())
    for family, host in _LOOPBACKS:
        try:
            port = _bind(listener, family, host, port)
        except OSError as error:
            if family != socket.AF_INET6 or error.errno not in _NO_IPV6:
                listener.close()
                raise os_error(error.errno or errno.EINVAL, "listen", f"localhost:{port}") from None
    return listener._replace(port=port)


def _set_ports(listener: _Listener, host: str, ports: Set[int]) -> None:
    bound = {sock.getsockname()[1]: fd for fd, sock in listener.sockets.items()}
    for port in bound.keys() - ports:
        listener.ready.unregister(bound[port])
        listener.sockets.pop(bound[port]).close()
    for port in ports - bound.keys():
        _bind(listener, socket.AF_INET, host, port)


def _bind(listener: _Listener, family: int, host: str, port: int) -> int:
    """Returns the port, which the kernel picks in place of 0."""
    sock = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    sock.setblocking(False)
    listener.sockets[sock.fileno()] = sock
    listener.ready.register(sock, select.EPOLLIN)
    return int(sock.getsockname()[1])


async def _accept(listener: _Listener) -> socket.socket:
    while not listener.ready.closed:
        for fd, _ in listener.ready.poll(0):
            with suppress(BlockingIOError, ConnectionError):
                return listener.sockets[fd].accept()[0]
        await trio.lowlevel.wait_readable(listener.ready)
    raise trio.ClosedResourceError


async def _relay(sock: Socket, connection: Connection, event: Message) -> None:
    """Until both directions have ended. If it breaks first, the local peer gets a reset."""
    delivered, answered = trio.Event(), trio.Event()

    async def host_to_guest() -> None:
        try:
            while (data := stream_data(await connection.receive())) is not None:
                view = memoryview(data)
                while view:
                    view = view[await sock.send(view) :]
        except OSError:
            await answered.wait()  # A peer that refuses the rest may have said why.
            raise
        with suppress(OSError):  # The peer has closed, which the other direction reports.
            sock.shutdown(socket.SHUT_WR)
        _reset_on_close(sock, False)
        delivered.set()
        await connection.receive()
        raise ProtocolError("a frame after the end of a tunnel's stream")

    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _reset_on_close(sock, True)
    await connection.send_event(event)
    async with helper_tasks() as nursery:
        nursery.start_soon(host_to_guest)
        with suppress(Disconnected):  # What the host sent before it left is still delivered.
            while data := await sock.recv(_PIECE):
                await connection.send(frames.header(Kind.DATA, len(data)), data)
            if not delivered.is_set():
                _check_not_reset(sock)
            await connection.send(frames.END)
        answered.set()
        await delivered.wait()


def _check_not_reset(sock: Socket) -> None:
    """The kernel tells of a reset once. If it told a send, `recv` sees only an end."""
    try:
        sock.getpeername()
    except OSError:
        raise os_error(errno.ECONNRESET, "tunnel") from None


def _reset_on_close(sock: Socket, reset: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
