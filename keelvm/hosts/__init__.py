"""Where sandboxes run: this machine, or another one through its server."""

import os

from .base import Host


def find(host: str | Host | None) -> Host:
    """None is $KEELVM_HOST. Without that, or given "", it is this machine."""
    if isinstance(host, Host):
        return host
    if not (url := os.environ.get("KEELVM_HOST", "").strip() if host is None else host):
        from .local import LocalHost

        return LocalHost()
    from .remote.host import RemoteHost  # Its HTTP client takes long to import.

    return RemoteHost.at(url)
