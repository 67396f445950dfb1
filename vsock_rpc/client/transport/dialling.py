"""Connecting a socket to an address."""

import errno
import socket
from collections.abc import Callable

from .address import Address
from .sockets import Disconnected, NotListening, Socket


def new_socket(address: Address) -> Socket:
    if address.server:
        from .upgrade import ServerSocket  # Here, since `ssl` takes long to import.

        return ServerSocket(address.server)
    return Socket(socket.socket(socket.AF_VSOCK if address.scheme == "vsock" else socket.AF_UNIX))


async def dial(sock: Socket, address: Address, on_frozen: Callable[[], object] = bool) -> None:
    """`on_frozen` is called if a server says that the guest is being saved."""
    try:
        if address.server:
            await sock.connect((address.target, on_frozen))
            return
        with address.endpoint() as endpoint:
            await sock.connect(endpoint)
    except (PermissionError, NotADirectoryError) as error:  # Waiting would not help.
        error.filename = str(address.server or address.target)
        raise
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE) and address.server:
            raise
        # A server that is down may be starting again, with its guests unharmed.
        gone = (
            error.errno in (errno.ENOENT, errno.ECONNREFUSED, errno.ENODEV) and not address.server
        )
        raise (NotListening if gone else Disconnected)(error.strerror or str(error)) from None
