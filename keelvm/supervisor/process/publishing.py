"""Listening on the host for a sandbox's published ports."""

import logging
from collections.abc import Sequence
from functools import partial

from vsock_rpc import AsyncForward, internal

from ...config import ports
from . import endpoint


class Publisher:
    def __init__(self) -> None:
        # Each connection that the guest refuses would be a line in a log that has no limit.
        logging.getLogger("vsock_rpc").setLevel(logging.ERROR)
        # As a client, so that a connection waits while the guest is being saved.
        self._guest = internal.without_pings(endpoint.AS_CLIENT)
        self._open: list[tuple[ports.Port, AsyncForward]] = []

    async def publish(self, wanted: Sequence[str], before: Sequence[str] = ()) -> list[str]:
        """Forward these and no others. Returns them with the ports picked.

        Those in `before` are picked again if they are free.
        """
        picked = {port._replace(host=0): port.host for port in map(ports.parse, before)}
        missing = [*map(ports.parse, wanted)]
        for port, forward in [*self._open]:
            if port in missing:
                missing.remove(port)
            else:
                self._open.remove((port, forward))
                await forward.aclose()
        for port in missing:
            listen = partial(self._guest.forward, port.guest, host=port.address)
            try:
                try:
                    forward = await listen(picked.get(port, port.host))
                except OSError:
                    forward = await listen(port.host)
            except OSError as error:
                raise ports.cannot_publish(port, error) from None
            self._open.append((port, forward))
        return [str(port._replace(host=forward.port)) for port, forward in self._open]
