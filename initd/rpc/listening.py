"""Listening on vsock."""

import errno
import socket


def on_vsock(port: int) -> socket.socket:
    try:
        listener = socket.socket(socket.AF_VSOCK)
        # Four times the usual window, so that bulk data takes fewer passes of the event loop.
        for option in (socket.SO_VM_SOCKETS_BUFFER_MAX_SIZE, socket.SO_VM_SOCKETS_BUFFER_SIZE):
            listener.setsockopt(socket.AF_VSOCK, option, 1 << 20)
        listener.bind((socket.VMADDR_CID_ANY, port))
    except OSError as error:
        lacking = error.errno in (errno.EAFNOSUPPORT, errno.ENODEV)
        cause = "the kernel has no vsock driver or device" if lacking else error.strerror
        raise OSError(f"cannot listen on vsock port {port}: {cause}") from None
    listener.listen(socket.SOMAXCONN)
    return listener
