"""Bytes over a tunnel or a socket, with or without TLS. A peer's failure is raised as `Broken`."""

import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from vsock_rpc import GuestError

from .messages import Broken

_PIECE = 16 << 10  # The most that a TLS record holds.


class _Transport(ByteStream):
    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[bytes]]
    ) -> None:
        self._send = send
        self._receive = receive
        self._send_lock = anyio.Lock(fast_acquire=True)  # TLS also writes while it reads.
        self.unread = b""

    async def send(self, item: bytes) -> None:
        async with self._send_lock:
            await self._send(item)

    async def receive(self, max_bytes: int = 0) -> bytes:
        data, self.unread = self.unread, b""
        if data := data or await self._receive():
            return data
        raise anyio.EndOfStream

    async def send_eof(self) -> None:
        """Nothing to do: the code that opened the tunnel or the socket closes it."""

    aclose = send_eof


class Connection:
    """A byte stream, plain until `start_tls`. `peer` is how messages name the other end."""

    def __init__(
        self,
        peer: str,
        send: Callable[[bytes], Awaitable[None]],
        receive: Callable[[], Awaitable[bytes]],
    ) -> None:
        self.peer = peer
        self.speaks_h2 = False
        self._transport = _Transport(send, receive)
        self._stream: ByteStream = self._transport
        self._read_ahead: ssl.SSLObject | None = None

    async def peek_server_name(self) -> str | None:
        """The name in the peer's TLS ClientHello, if it sends one. The bytes stay unread."""

        def note(_: ssl.SSLObject, name: str | None, __: object) -> int:
            found.append(name)
            return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR  # Ends this handshake, which no one sees.

        found: list[str | None] = []
        context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), []
        context.sni_callback = note
        tls = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
        with suppress(ssl.SSLError):
            while data := await self.receive():
                seen.append(data)
                incoming.write(data)
                with suppress(ssl.SSLWantReadError):
                    tls.do_handshake()
        self._transport.unread = b"".join(seen)
        return found[0] if found else None

    def take_unread(self) -> bytes:
        data, self._transport.unread = self._transport.unread, b""
        return data

    async def start_tls(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """Without a `hostname`, we are the server."""
        with self.peer_errors():
            self._stream = await TLSStream.wrap(
                self._transport,
                server_side=hostname is None,
                hostname=hostname,
                ssl_context=context,
                standard_compatible=False,
            )
        if hostname:  # A guest's records come singly, so it cannot queue up much work in one step.
            self._read_ahead = self._stream.extra(TLSAttribute.ssl_object)
        self.speaks_h2 = self._stream.extra(TLSAttribute.alpn_protocol) == "h2"

    async def send(self, data: bytes) -> None:
        with self.peer_errors():
            await self._stream.send(data)

    async def receive(self) -> bytes:
        """Returns empty bytes at the end of the stream."""
        with self.peer_errors(), suppress(anyio.EndOfStream):
            return b"".join([await self._stream.receive(_PIECE), *self._decrypt_the_rest()])
        return b""

    def _decrypt_the_rest(self) -> Iterator[bytes]:
        """anyio gives one record at a time, and a download is much faster in larger pieces."""
        with suppress(ssl.SSLWantReadError):
            while self._read_ahead and (data := self._read_ahead.read(_PIECE)):
                yield data

    @contextmanager
    def peer_errors(self, *more: type[Exception]) -> Iterator[None]:
        """Raise TLS and I/O errors, and those of the types in `more`, as `Broken`."""
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise Broken(self.peer, f"has a bad certificate: {error.verify_message}") from None
        except ssl.SSLError as error:
            raise Broken(self.peer, f"failed in TLS: {error.reason or error}") from None
        except (OSError, GuestError, anyio.EndOfStream, anyio.BrokenResourceError):
            raise Broken(self.peer) from None
        except more as error:
            # Its text could quote a header, with a secret in it.
            raise Broken(self.peer, f"failed in HTTP ({type(error).__name__})") from None
