"""What passes between a sandbox's supervisor and whoever starts or saves it."""

from msgspec import Struct

from .home.records import Config, Rule
from .vmm.machine import Machine

READY = b"ready\n"
DONE = b"done\n"


class Orders(Struct, kw_only=True):
    """They come on stdin, since anyone can read a command line."""

    config: Config
    machine: Machine
    harness_env: dict[str, dict[bytes, bytes]] = {}
    secrets: dict[str, str] = {}
    configure: bool = True
    online: bool = True  # False if it is started only to be stopped.
    lock_fd: int = -1
    owner_fd: int | None = None  # A pidfd. The sandbox dies with that process.


class Save(Struct, tag=True):
    into: bytes | None  # An empty folder for a snapshot, or None to pause.


class ChangeRules(Struct, tag=True):
    add: list[Rule]
    remove: list[str]


class Extend(Struct, tag=True):
    """None leaves a limit as it is, and 0 lifts it."""

    lifetime: float | None
    idle_timeout: float | None


class Expire(Struct, tag=True):
    """Unlike `Extend`, this may also shorten the lifetime."""

    seconds: float
    pause: bool = False


# A line of JSON to the control socket. The answer is DONE, or why it failed.
Order = Save | ChangeRules | Extend | Expire
