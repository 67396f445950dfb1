"""What passes between whoever starts a sandbox and its supervisor."""

from msgspec import Struct

from .home.records import Config

READY = b"ready\n"


class Orders(Struct):
    config: Config
    accel: str
    lock_fd: int
    owner_fd: int | None  # A pidfd. The sandbox dies with that process.
