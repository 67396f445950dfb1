"""TLS over a tunnel or a socket, with one kind of error."""

import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSAttribute, TLSStream

from vsock_rpc import GuestError

from .messages import Broken

_PIECE = 256 << 10


class _Transport(ByteStream):
    def __init__(
        self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[bytes]]
    ) -> None:
        self._send = send
        self._receive = receive
        self._turn = anyio.Lock(fast_acquire=True)  # TLS also writes while it reads.

    async def send(self, item: bytes) -> None:
        async with self._turn:
            await self._send(item)

    async def receive(self, max_bytes: int = 0) -> bytes:
        if data := await self._receive():
            return data
        raise anyio.EndOfStream

    async def send_eof(self) -> None:
        """Whoever opened the tunnel or the socket ends it."""

    aclose = send_eof


class Secure:
    """`peer` names the other end in errors."""

    def __init__(self, peer: str) -> None:
        self.peer = peer

    async def shake_hands(
        self,
        send: Callable[[bytes], Awaitable[None]],
        receive: Callable[[], Awaitable[bytes]],
        context: ssl.SSLContext,
        hostname: str | None = None,
    ) -> None:
        """Without a `hostname`, we are the server."""
        with self.blamed():
            self._tls = await TLSStream.wrap(
                _Transport(send, receive),
                server_side=hostname is None,
                hostname=hostname,
                ssl_context=context,
                standard_compatible=False,
            )
        self.speaks_h2 = self._tls.extra(TLSAttribute.alpn_protocol) == "h2"

    async def send(self, data: bytes) -> None:
        with self.blamed():
            await self._tls.send(data)

    async def receive(self) -> bytes:
        """Empty at the end."""
        with self.blamed(), suppress(anyio.EndOfStream):
            return await self._tls.receive(_PIECE)
        return b""

    @contextmanager
    def blamed(self, *more: type[Exception]) -> Iterator[None]:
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
