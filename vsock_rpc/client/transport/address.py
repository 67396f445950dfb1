"""The three forms of address."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...wire.base import PORT
from ...wire.errors import InvalidArgument

_MAX_SOCKET_PATH = 107


class Address(NamedTuple):
    scheme: str
    target: str

    def __str__(self) -> str:
        return f"{self.scheme}:{self.target}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        scheme, _, target = text.partition(":")
        if scheme in ("firecracker", "unix") and target and "\0" not in target:
            return cls(scheme, os.path.join(os.getcwd(), target))
        if scheme == "vsock" and target.isascii() and target.isdigit():
            if 3 <= int(target) < 0xFFFFFFFF:  # The others name the host or a wildcard.
                return cls(scheme, target)
            raise InvalidArgument(f"{target} is not a guest's CID: those start at 3")
        raise InvalidArgument(f"an address is firecracker:PATH, vsock:CID or unix:PATH: {text!r}")

    @contextmanager
    def endpoint(self) -> Iterator[str | tuple[int, int]]:
        """What to pass to `socket.connect`."""
        if self.scheme == "vsock":
            yield int(self.target), PORT
        elif len(os.fsencode(self.target)) <= _MAX_SOCKET_PATH:
            yield self.target
        else:
            fd = os.open(self.target, os.O_PATH)
            try:
                yield f"/proc/self/fd/{fd}"
            finally:
                os.close(fd)
