"""Where and how a server listens."""

import asyncio
import ipaddress
import logging
import signal
import socket
import ssl
import threading
from pathlib import Path
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..config.rules import format_address
from ..errors import SandboxError

_KEEP_ALIVE = 330  # Longer than a client keeps a connection, so that it is never ours to close.


class Place(NamedTuple):
    address: str
    port: int
    certificate: Path | None = None
    key: Path | None = None  # Unless it is in the certificate's file.


def listen(place: Place) -> socket.socket:
    """Beyond loopback this insists on TLS."""
    try:
        address = ipaddress.ip_address(place.address)
    except ValueError:
        raise SandboxError(f"{place.address!r} is not an address such as 127.0.0.1") from None
    if not (address.is_loopback or place.certificate):
        raise SandboxError(f"to listen on {address}, the server needs --tls-cert and --tls-key")
    if place.certificate:
        _check_certificate(place.certificate, place.key)
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server(place[:2], family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise SandboxError(f"cannot listen on port {place.port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket, place: Place, name: str | None = None) -> str:
    address, port = listener.getsockname()[:2]
    return f"{'https' if place.certificate else 'http'}://{format_address(name or address, port)}"


def server_for(
    app: ASGIApp, place: Place, http: type[asyncio.Protocol] = H11Protocol
) -> uvicorn.Server:
    """An `app` that leaves a response unfinished has its connection cut, and means to."""
    config = uvicorn.Config(
        app,
        http=http,
        ws="wsproto",
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,  # Signed URLs would be in it.
        server_header=False,  # A guest's answers have their own.
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=1,
        ssl_certfile=place.certificate,
        ssl_keyfile=place.key,
    )
    logging.getLogger("uvicorn.error").addFilter(lambda r: "returned without" not in str(r.msg))
    return _Server(config)


class _Server(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn raises these again once it has stopped, and requests are still being ended then.
        for number in (signal.SIGINT, signal.SIGTERM):
            if threading.current_thread() is threading.main_thread():
                signal.signal(number, lambda *_: None)
        await super().serve(sockets)


def _check_certificate(certificate: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = f"{certificate} and {key}" if key else f"{certificate}, with no --tls-key"
        raise SandboxError(
            f"found no certificate with its unencrypted key, in PEM, in {files}: {error}"
        ) from None
