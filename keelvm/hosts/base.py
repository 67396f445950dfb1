"""What each kind of host does. `AsyncSandbox` has the contract of the calls that it passes on."""

# mypy: disable-error-code="empty-body"

import builtins
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from keelvm_build.host.tools import BuildError
from vsock_rpc import AsyncGuest, InvalidArgument
from vsock_rpc.internal import Address, helper_tasks, uninterrupted

from ..config.generated import VmOptions
from ..config.policy import Policy
from ..config.secrets import News
from ..egress.approvals import EgressRequest
from ..egress.log import EgressRecord
from ..errors import NoSuchSandbox, SandboxError
from ..history import HistoryRecord
from ..home.listing import SandboxInfo, SnapshotInfo
from ..home.records import Lease
from ..home.snapshots import LeftOut
from ..supervisor.protocol import VISIT_TERM
from .verbs import Labels, Names, Rules, Seconds, Text, Values, verb


class Start(NamedTuple):
    name: str | None  # None for a throwaway.
    options: VmOptions
    secrets: Mapping[str, str]  # The values that the caller holds.
    exist_ok: bool = False
    on_hold: bool = False  # Its time limits and its ports wait for `Handle.assign`.
    lease: Lease | None = None  # For a new one.
    policy: Policy | None = None  # If a server's client asks.


class Handle(ABC):
    """One sandbox, across its stops and starts. It holds no connection, and can be pickled."""

    name: str
    address: Address
    identity: str | None  # Unlike its name, this is never used again.
    is_throwaway: bool
    # Set if this handle has booted the VM: a number for that run, which lasts through a restore.
    run: int | None = None
    secrets: Mapping[str, str] = {}  # For a resume or a fork.
    policy: Policy | None = None  # If a server's client has it.
    absence: str | None = None  # Why its guest is not there, if the last `wake` has found out.
    has_docker = False  # Known only to a handle that `Host.start` has made.

    def prepare_client(self, guest: AsyncGuest) -> None:
        """Tell a client of its guest whatever helps that to judge a silence."""

    def is_saving(self) -> bool:
        """Whether its guest is known to be frozen for a snapshot."""
        return False

    @abstractmethod
    def for_others(self) -> "Handle":
        """A copy that has not booted the VM, and has no secret."""

    @abstractmethod
    async def wait_for_end(self) -> None:
        """Return when the VM that is running now has gone."""

    @abstractmethod
    async def fork(
        self, names: Sequence[str | None], leases: Mapping[str, Lease] = {}
    ) -> builtins.list["Handle"]: ...

    @abstractmethod
    async def assign(self, name: str | None, given: VmOptions) -> "Handle":
        """Put one that was started on hold to use. With a `name`, this handle is spent."""

    @abstractmethod
    async def update(self, given: VmOptions, unlabel: Sequence[str] = ()) -> builtins.list[str]:
        """Returns the options that wait for its next boot. Secrets take their values from ours."""

    @asynccontextmanager
    async def visit(self) -> AsyncIterator[AsyncGuest]:
        """Yield a client for file calls. A stopped or paused sandbox is so again afterwards."""

        async def renew() -> None:
            while True:
                await anyio.sleep(VISIT_TERM / 4)
                with suppress(SandboxError):  # The calls on the guest then say what is wrong.
                    await self.renew_visit(visitor)

        visitor = os.urandom(8).hex()
        try:
            await self.begin_visit(visitor)
            async with helper_tasks() as helpers, AsyncGuest(self.address) as guest:
                helpers.start_soon(renew)
                self.prepare_client(guest)
                yield guest
        finally:
            await uninterrupted(partial(self.end_visit, visitor))

    @abstractmethod
    async def export(self, path: Path) -> None: ...

    @verb(reads=True)
    async def describe(self) -> SandboxInfo | None:
        """None while it is being made, and once it has been removed."""

    @verb(reads=True)
    async def is_running(self) -> bool:
        """Whether it runs, once any start or stop that is under way has ended."""

    @verb(reads=True)
    async def egress_log(self, since: float | None = None) -> builtins.list[EgressRecord]:
        """With `since`, a Unix time, only the end of the log is read."""

    @verb(reads=True)
    async def history(self) -> builtins.list[HistoryRecord]: ...

    @verb(starts=True)
    async def begin_visit(self, visitor: Text) -> None: ...

    @verb(reads=True)
    async def renew_visit(self, visitor: Text) -> None: ...

    @verb(reads=True)
    async def end_visit(self, visitor: Text) -> None: ...

    @verb(reads=True)
    async def next_refusal(self, asker: Text, wait: Seconds) -> EgressRequest | None:
        """The oldest that awaits an answer. Refused requests wait while this is called again."""

    @verb(reads=True)
    async def stop_asking(self, asker: Text) -> None: ...

    @verb(reads=True)
    async def allow_once(self, request: int, rules: Rules) -> None: ...

    @verb(reads=True)
    async def refuse(self, rule: Text) -> None:
        """Answer every request that wants this rule, until no one is asking any more."""

    @verb(reads=True)
    async def set_secrets(self, values: Values, provider: Text) -> None:
        """Give the running sandbox these values. From then on it asks only that provider."""

    @verb(reads=True)
    async def watch_secret(self, secret: Text, provider: Text, wait: Seconds) -> News:
        """While this is called again, a request that gets a 401 waits for `set_secrets`."""

    @verb(reads=True)
    async def console(self) -> bytes: ...

    @verb()
    async def wake(self) -> bool:
        """Resume it if it has paused itself. Returns whether a call should try again."""

    @verb()
    async def snapshot(self, name: str, *, replace: bool = False, labels: Labels = {}) -> None: ...

    @verb(starts=True)
    async def restore(self, name: str, *, cold: bool) -> None: ...

    @verb()
    async def pause(self) -> None: ...

    @verb(starts=True)
    async def resume(self, *, cold: bool) -> None: ...

    @verb()
    async def extend(self, lifetime: Seconds | None, idle_timeout: Seconds | None) -> None: ...

    @verb()
    async def expire(self, lifetime: Seconds, *, pause: bool, kept: Seconds | None = None) -> None:
        """Replace its lease: it stops or pauses that long from now, and is deleted after `kept`."""

    @verb()
    async def change_rules(self, rules: Rules, names: Names) -> None:
        """Add `rules`, and remove those that a user who denies `names` means."""

    @verb()
    async def set_rules(self, rules: Rules) -> None:
        """Replace a running sandbox's rules, in one step."""

    @verb()
    async def stop(self, *, force: bool) -> None: ...

    @verb()
    async def stop_own_run(self) -> None:
        """Stop it, unless the VM that runs now is not the one of `run`."""

    @verb()
    async def remove(self, *, force: bool = True) -> None:
        """Without `force`, a running one raises `AlreadyRunning`."""


class Host(ABC):
    @abstractmethod
    async def start(self, request: Start) -> Handle: ...

    @abstractmethod
    async def connect(self, name: str, *, stopped_ok: bool) -> Handle: ...

    @abstractmethod
    async def list(self, labels: Mapping[str, str | None]) -> builtins.list[SandboxInfo]: ...

    @abstractmethod
    async def list_snapshots(self) -> builtins.list[SnapshotInfo]: ...

    @abstractmethod
    async def remove_snapshot(self, name: str) -> None: ...

    @abstractmethod
    async def export_snapshot(
        self, name: str, path: Path, without: LeftOut | None = None
    ) -> None: ...

    @abstractmethod
    async def import_snapshot(self, path: Path, name: str | None, *, trust: bool) -> str:
        """Returns its name, which by default is the one that it was exported under.

        Without `trust`, it loses the options that name something of the host's.
        """

    @abstractmethod
    async def renew(self, names: Sequence[str]) -> builtins.list[str]:
        """Give their leases a new term. Returns those that have none."""

    async def has_snapshot(self, name: str) -> bool:
        return any(info.name == name for info in await self.list_snapshots())

    async def remove(self, name: str) -> None:
        """Whichever sandbox has that name, if any has."""
        with suppress(NoSuchSandbox):
            await (await self.connect(name, stopped_ok=True)).remove()


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (BuildError, InvalidArgument) as error:
        raise SandboxError(str(error)) from None
