"""Accepting the host's connections without using up the process's descriptors.

QEMU's messages carry descriptors, and the supervisor needs some for its own work. So the highest
ones are a reserve: a connection that gets one of them is closed at once, and its client dials
again. The supervisor's own connections, by which it saves and stops the guest, may use half of it.
"""

import errno
import os
import resource
import select
import socket
import struct
import time

_RESERVE = 32
_RETRY_DELAY = 0.1
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_CREDENTIALS = struct.Struct("iII")


class Listener:
    def __init__(self, sock: socket.socket, poll: select.epoll) -> None:
        self.socket = sock
        self._poll = poll
        self._paused_until: float | None = None
        sock.setblocking(False)
        poll.register(sock, select.EPOLLIN)

    def accept(self) -> socket.socket | None:
        """The next connection, if there is one and there is room for it."""
        try:
            client = self.socket.accept()[0]
        except (BlockingIOError, ConnectionError):
            return None
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
            # The client stays in the backlog, where it would wake the loop without end.
            self._poll.modify(self.socket, 0)
            self._paused_until = time.monotonic() + _RETRY_DELAY
            return None
        if _is_reserved(client):
            client.close()
            return None
        return client

    def resume_if_due(self) -> float | None:
        """End a pause that is over. Return the seconds that are left of one that is not."""
        if self._paused_until is None:
            return None
        if (left := self._paused_until - time.monotonic()) > 0:
            return left
        self._poll.modify(self.socket, select.EPOLLIN)
        self._paused_until = None
        return None


def _is_reserved(client: socket.socket) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    reserve = min(_RESERVE, limit // 4)
    peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(peer)[0] == os.getpid():
        reserve //= 2
    # The kernel gives out the lowest free number, so all below this one are in use.
    return client.fileno() >= limit - reserve
