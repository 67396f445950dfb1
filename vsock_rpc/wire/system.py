"""Messages about the guest as a whole."""

from typing import Annotated

from msgspec import Meta

from .base import Call, Count, Id, Message, Seconds

# Where PID 1 keeps the `ca` that it was last given, and the part that the image did not trust.
CA_FILE = "/etc/ssl/keelvm.pem"
CA_ANCHOR = "/usr/local/share/ca-certificates/keelvm.crt"
# Variables that are to name the system's bundle, besides the four that every guest sets.
CaVariables = Annotated[list[Annotated[str, Meta(pattern=r"\A\w{1,64}\Z")]], Meta(max_length=64)]


class Ping(Call, tag="ping"):
    owner: Id | None = None
    release: list[Id] = []


class Leave(Call, tag="leave"):
    owner: Id


class Configure(Call, tag="configure"):
    clock_ns: Count | None = None
    entropy: bytes = b""
    hostname: str | None = None
    env: dict[bytes, bytes] | None = None
    hosts: dict[str, str] | None = None
    harness_env: dict[str, dict[bytes, bytes]] = {}
    forked: bool = False  # The guest is a copy, and takes a new boot id.
    ca: bytes | None = None  # PEM.
    ca_variables: CaVariables = []


class SetUser(Call, tag="user"):
    """Whom later calls act as if they name no one. None is the image's user."""

    user: str | None = None


class Sync(Call, tag="sync"):
    untouched: Count | None = None  # Before a save: the bytes of RAM that the host does not hold.
    preload: list[bytes] = []  # Then the files whose paths begin so are read into the page cache.


class Freeze(Call, tag="freeze"):
    """No job runs until the next `Configure` has brought new entropy."""


class Idle(Call, tag="idle"):
    """Answered once the guest has not been in use for this long."""

    seconds: Seconds

    waits = True


class Shutdown(Call, tag="shutdown"):
    grace: Seconds = 5.0


class Usage(Message):
    """The size of the memory or of a disk, and how much of it is available, in bytes."""

    total: int
    available: int


class Mount(Message):
    """A filesystem that is mounted in the guest."""

    path: bytes
    source: bytes
    type: str
    read_only: bool


class Info(Message):
    """What a guest says about itself. `boot` is an id that changes with each boot."""

    boot: str
    capabilities: list[str]
    hostname: str
    kernel: str
    pid: int
    uptime: float
    cpus: int
    cpu_time: float  # Busy seconds since boot, summed over all CPUs.
    load: tuple[float, float, float]
    memory: Usage
    disk: Usage  # Of `/`.
    mounts: list[Mount]
    harnesses: dict[str, str]  # Name to mount point.
    timeline: dict[str, float]  # Step to the kernel's uptime at its end.


class GetInfo(Call, tag="info"):
    reply_type = Info
