"""Listening on the host for a sandbox's published ports."""

import logging
from collections.abc import Sequence

from vsock_rpc import internal

from ...config import ports
from ...home.folders import CLIENT_SOCKET


async def publish(wanted: Sequence[str]) -> list[str]:
    """Forward them for as long as this process lives. Returns them with the ports picked."""
    # Each connection that the guest refuses would be a line in a log that has no limit.
    logging.getLogger("vsock_rpc").setLevel(logging.ERROR)
    # As a client, so that a connection waits while the guest is being saved.
    guest = internal.without_pings(f"firecracker:{CLIENT_SOCKET}")
    published = []
    for port in map(ports.parse, wanted):
        try:
            forward = await guest.forward(port.guest, port.host, host=port.address)
        except OSError as error:
            raise ports.cannot_publish(port, error) from None
        published.append(str(port._replace(host=forward.port)))
    return published
