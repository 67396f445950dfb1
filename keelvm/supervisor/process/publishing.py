"""Listening on the host for a sandbox's published ports."""

import logging
from collections.abc import Sequence
from functools import partial

from vsock_rpc import internal

from ...config import ports
from ...home.folders import CLIENT_SOCKET


async def publish(wanted: Sequence[str], before: Sequence[str] = ()) -> list[str]:
    """Forward them for as long as this process lives. Returns them with the ports picked.

    Those in `before` are picked again if they are free.
    """
    # Each connection that the guest refuses would be a line in a log that has no limit.
    logging.getLogger("vsock_rpc").setLevel(logging.ERROR)
    # As a client, so that a connection waits while the guest is being saved.
    guest = internal.without_pings(f"firecracker:{CLIENT_SOCKET}")
    published = []
    picked = {port._replace(host=0): port.host for port in map(ports.parse, before)}
    for port in map(ports.parse, wanted):
        listen = partial(guest.forward, port.guest, host=port.address)
        try:
            try:
                forward = await listen(picked.get(port, port.host))
            except OSError:
                forward = await listen(port.host)
        except OSError as error:
            raise ports.cannot_publish(port, error) from None
        published.append(str(port._replace(host=forward.port)))
    return published
