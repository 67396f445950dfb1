"""Our lines in the files of /etc. They are marked, so that those of the guest's users stay."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from ..linux.fds import read_file

_OURS = b" # keelvm"


def set_hosts(hosts: list[tuple[str, str]]) -> None:
    own = [("localhost", "127.0.0.1"), ("localhost", "::1"), (socket.gethostname(), "127.0.1.1")]
    _set_lines("/etc/hosts", (f"{address}\t{name}" for name, address in hosts + own))


def set_hostname() -> None:
    update("/etc/hostname", socket.gethostname().encode() + b"\n")


def set_resolvers(addresses: Iterable[str]) -> None:
    _set_lines("/etc/resolv.conf", (f"nameserver {address}" for address in addresses))


def _set_lines(path: str, lines: Iterable[str]) -> None:
    ours, old = [line.encode() + _OURS for line in lines], read(path).splitlines()
    if (new := ours + [line for line in old if not line.endswith(_OURS)]) != old:
        update(path, b"".join(line + b"\n" for line in new))


def read(path: str) -> bytes:
    with suppress(OSError):
        return read_file(path)
    return b""


def update(path: str, content: bytes, mode: int = 0o644) -> None:
    """Replace the file at once, if it differs. `mode` is for a new one."""
    if read(path) != content:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = path + ".keelvm"
        with suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            with open(draft, "xb") as file:
                os.chmod(file.fileno(), os.stat(path).st_mode if os.path.isfile(path) else mode)
                file.write(content)
            os.replace(draft, path)
        except OSError:
            with suppress(OSError):  # It would keep the last of a full disk's room.
                os.unlink(draft)
            raise
