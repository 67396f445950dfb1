"""What can change about a sandbox while it runs: its rules, secrets, ports, user and times."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from keelvm_build.host.tools import BuildError
from vsock_rpc import GuestError

from ...config import rulesets
from ...config.rules import Rule
from ...errors import SandboxError
from ...home import records
from ...home.folders import Folder
from ...home.records import RunState
from ..protocol import Assign, ChangeRules, Launch, Update
from . import booting, endpoint, following
from .lifespan import Lifespan
from .publishing import Publisher

if TYPE_CHECKING:
    from .egress import Egress

FAILURES = (GuestError, SandboxError, BuildError, OSError)


class Settings:
    """Applies changes, and keeps `launch`, `run` and the sandbox's record up to date."""

    def __init__(self, launch: Launch, run: RunState, lifespan: Lifespan) -> None:
        self._launch, self._run, self._lifespan = launch, run, lifespan
        self.egress: Egress | None = None
        self.refusals = following.Refusals(self.folder.egress_log)
        self.ports = Publisher()

    @property
    def folder(self) -> Folder:
        return Folder(Path(), self._launch.name)  # Relative, since it may be renamed.

    def make_egress(self) -> "Egress":
        from .egress import Egress

        self.egress = self.egress or Egress(self.folder, self._launch)
        self.refusals.on_refusal = self.egress.tell_of_refusal
        return self.egress

    async def assign(self, request: Assign) -> None:
        launch, config = self._launch, request.config
        launch.on_hold, self._run.origin = False, request.origin
        self._lifespan.begin(config, request.lifetime)
        is_renamed = request.name != launch.name
        is_rerouted = (config.allow, config.secrets) != (launch.config.allow, launch.config.secrets)
        launch.name, launch.config, launch.secrets = request.name, config, request.secrets
        if self.egress or is_rerouted:
            self.make_egress().update(launch)
        self._run.ports = await self.ports.publish(request.ports)
        if is_renamed or is_rerouted:
            async with endpoint.connect_directly() as guest:
                if is_renamed:
                    await guest.configure(hostname=self.folder.hostname)
                if is_rerouted:
                    await self.make_egress().join(guest)
        # Last, so that a full disk costs a restored sandbox neither its rules nor its ports.
        records.save(self.folder.config_file, config, durable=not self.folder.is_throwaway)

    async def update(self, request: Update) -> None:
        """If a port or the user cannot be had, nothing changes."""
        launch, before = self._launch, self._launch.config
        config = request.apply(before)
        try:
            if "ports" in request.fields:
                self._run.ports = await self.ports.publish(config.ports)
            if config.user != before.user:
                async with endpoint.connect_directly() as guest:
                    await booting.set_user(guest, config.user)
            records.save(self.folder.config_file, config, durable=True)
        except FAILURES:
            if "ports" in request.fields:
                self._run.ports = await self.ports.publish(before.ports, self._run.ports)
            raise
        launch.config = config
        if request.fields.keys() & {"lifetime", "idle_timeout", "on_idle"}:
            is_kept = "lifetime" not in request.fields
            self._lifespan.begin(config, self._lifespan.left if is_kept else config.lifetime)
        if (config.allow, config.secrets) != (before.allow, before.secrets):
            values = launch.secrets | request.secrets
            launch.secrets = {name: values[name] for name in config.secrets}
            self.make_egress().update(launch)
            async with endpoint.connect_directly() as guest:
                await self.make_egress().join(guest)

    async def change_rules(self, request: ChangeRules) -> None:
        def adopt(allow: list[Rule]) -> None:
            config = structs.replace(self._launch.config, allow=allow)
            records.save(self.folder.config_file, config, durable=True)
            self._launch.config = config
            if self._launch.purpose == "use":
                self.make_egress().set_rules(allow)

        before, offered = self._launch.config.allow, request.offered
        # Our side first, so that a guest cannot keep a name by not answering.
        adopt(rulesets.changed(before, request.add, request.remove, offered))
        if self.egress:
            try:
                async with endpoint.connect_directly() as guest:
                    await self.egress.join(guest)
            except FAILURES:
                adopt(rulesets.changed(before, [], request.remove, offered))
                raise
