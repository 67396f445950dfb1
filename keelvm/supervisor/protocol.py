"""The messages between a sandbox's supervisor and the processes that start and control it.

A supervisor outlives an upgrade of keelvm. SIGTERM stops one of any version, and it gets requests
only if its `RunState` has this `VERSION`.
"""

from typing import Any, Literal

from msgspec import Struct

from ..config.labels import changed
from ..config.rules import Rule
from ..home.records import Config
from ..vmm.machine import Machine

VERSION = 1  # Raise it when a request, or a record that a supervisor writes, changes its meaning.

VISIT_TERM = 60

READY = b"ready\n"  # On the supervisor's stdout. Anything else there says why the boot failed.
DONE = b"done\n"  # On the control socket, before any result. Another answer says why it failed.

# "use": a sandbox as its user knows it.
# "stop": a paused sandbox that is resumed only to be shut down, which its supervisor does at once.
# "bare": a guest that is not configured, so it has no name, gateway or service. No one else may
# join it, and it ends with the process that started it.
# "visit": a stopped or paused sandbox that runs only for someone's file calls. It is not configured
# either, so its jobs stay frozen. It is stopped or paused again at a signal, when it has not
# been extended for a `VISIT_TERM`, or when the process that started it ends.
Purpose = Literal["use", "stop", "bare", "visit"]


class Fork(Struct):
    """Asks for a new supervisor. Its first line on stdin is its environment, as a list of pairs."""

    folder: bytes
    numbers: list[int]  # Those that the descriptors that come with this are to have there.
    has_gateway: bool


class Launch(Struct, kw_only=True):
    """What to run. It is one line on stdin, since anyone can read a command line."""

    name: str
    config: Config
    machine: Machine
    purpose: Purpose
    visitor: str | None
    event: str  # For its history.
    on_hold: bool  # Its time limits and its ports wait for an `Assign`.
    harness_env: dict[str, dict[bytes, bytes]]
    secrets: dict[str, str]
    folder_servers: list[list[str]]  # The command of a virtiofsd for each mount.
    lock_fd: int
    owner_fd: int | None = None  # A pidfd. A throwaway's VM is killed when that process ends.


class Save(Struct, tag="Save"):
    into: bytes | None  # An empty folder for a snapshot, or None to pause.


class ChangeRules(Struct, tag="ChangeRules"):
    add: list[Rule]
    remove: list[str]  # The `name` of each.
    offered: list[Rule] = []  # A server's, whose limits on paths stay in force.


class Update(Struct, tag="Update"):
    fields: dict[str, Any]  # Of its record, as in JSON.
    labels: dict[str, str | None]  # None removes one.
    secrets: dict[str, str] = {}  # The values of those whose hosts change.

    def apply(self, config: Config) -> Config:
        return config.with_fields(self.fields | {"labels": changed(config.labels, self.labels)})


class Extend(Struct, tag="Extend"):
    """None leaves a limit as it is, and 0 lifts it."""

    lifetime: float | None
    idle_timeout: float | None


class ReadLease(Struct, tag="ReadLease"):
    """Its lease has been replaced, and may end sooner now."""


class Assign(Struct, tag="Assign", kw_only=True):
    """Puts a sandbox that was started on hold to use. Its hardware stays as it is."""

    name: str
    config: Config
    secrets: dict[str, str]
    lifetime: float | None  # From now. It and `ports` may differ from those that are remembered.
    ports: list[str]
    origin: int | None = None  # As in `RunState`.


class UpdateLog(Struct, tag="UpdateLog"):
    """Answered once the logs have all that the guest has run and refused so far."""


class NextRefusal(Struct, tag="NextRefusal"):
    """Its result is the oldest request that waits for approval, if one comes within `wait`."""

    asker: str
    wait: float


class StopAsking(Struct, tag="StopAsking"):
    asker: str


class AllowOnce(Struct, tag="AllowOnce"):
    request: int
    rules: list[Rule]


class Refuse(Struct, tag="Refuse"):
    rule: str


class SetSecrets(Struct, tag="SetSecrets"):
    values: dict[str, str]
    provider: str  # Empty if no one will have new values.


class WatchSecret(Struct, tag="WatchSecret"):
    """Its result says whether the provider is to give a new value, or is no longer needed."""

    secret: str
    provider: str
    wait: float


GatewayRequest = NextRefusal | StopAsking | AllowOnce | Refuse | SetSecrets | WatchSecret
# Each is sent as one line of JSON, on a connection of its own to the control socket.
ControlRequest = (
    Save | ChangeRules | Update | Extend | ReadLease | Assign | UpdateLog | GatewayRequest
)
