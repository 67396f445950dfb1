"""What passes between a sandbox's supervisor and whoever starts or saves it."""

from msgspec import Struct

from .home.records import Config
from .vmm.machine import Machine

READY = b"ready\n"
DONE = b"done\n"


class Orders(Struct, kw_only=True):
    """They come on stdin, since anyone can read a command line."""

    config: Config
    machine: Machine
    harness_env: dict[str, dict[bytes, bytes]] = {}
    configure: bool = True
    lock_fd: int = -1
    owner_fd: int | None = None  # A pidfd. The sandbox dies with that process.


class Save(Struct):
    """Sent to the control socket. The answer is DONE, or why it failed."""

    into: bytes | None  # An empty folder for a snapshot, or None to pause.
