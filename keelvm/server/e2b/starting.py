"""Starting the VM of a template, within what the operator has allowed."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import anyio
import msgspec

from keelvm_build import architectures
from keelvm_build.images import bases, making
from vsock_rpc import AsyncGuest

from ... import readiness
from ...config.generated import VmOptions
from ...config.options import BY_NAME, to_stored
from ...desktop import session
from ...home.records import Lease
from ...hosts.base import Start
from ...hosts.local import LocalHost
from ...login import LOGIN_BASH
from ...pool import AsyncPool
from ...sandbox import AsyncSandbox, opened
from ...tasks import cpus
from ..service import Service
from .stored import Defaults

BASE = "base"
ENV_FILE = "/run/keelvm-envs.json"  # A start command began before its sandbox had variables.

# As the SDKs write it. It takes `ss`, which few images have.
_WAIT_FOR_PORT = re.compile(
    r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5})'
)

Options = dict[str, Any]


class Starter:
    """Starts sandboxes, each with the operator's options."""

    def __init__(self, service: Service) -> None:
        assert service.policy
        self.service, self.host, self.images = service, service.host, service.offer.images
        self.offered = service.policy.offered
        self.options = service.offer.options | {"mounts": self.offered.mounts}
        self.pool: AsyncPool | None = None  # Of `base`, with `options` as they are.
        names = ("cpus", "memory", "disk_size")
        self.sizes: dict[str, Any] = {name: BY_NAME[name].default for name in names}
        self.sizes |= to_stored({name: self.options.get(name) for name in names})
        self._starts = anyio.Semaphore(2 * cpus() if isinstance(self.host, LocalHost) else 1024)

    def offers(self, template: str) -> bool:
        return template == BASE or template in self.images

    def for_image(self, image: str | None) -> Options:
        """None is the image of `base`."""
        chosen = {} if image is None else {"image": image, "root_disk": None}
        return {"warm": not self.offered.mounts, **self.options, **chosen}

    async def for_desktop(self) -> Options:
        """The image goes by its file, so no desktop is up: the e2b-desktop SDK starts its own."""
        arch = architectures.choose(self.options.get("arch"))
        image = await anyio.to_thread.run_sync(
            partial(making.base_image, bases.DESKTOP, arch),
            abandon_on_cancel=True,  # The build goes on for the next request.
            limiter=anyio.CapacityLimiter(1),
        )
        return self.for_image(str(image)) | {"memory": self.options.get("memory") or session.MEMORY}

    async def warm_up(self) -> None:
        """So that no create waits for a build or a boot, and bad options show at once."""
        for image in (None, *self.images.values()):
            await (await self.start(None, self.for_image(image))).stop()

    async def start(
        self, name: str | None, options: Options, lease: Lease | None = None
    ) -> AsyncSandbox:
        if name and self.pool and options == self.for_image(None):
            return await self.pool.take(name)
        given = cast(VmOptions, options | {"lifetime": 0})  # An older record has one for its lease.
        async with self._starts:
            handle = await self.service.start(Start(name, given, {}, lease=lease))
            return await opened(AsyncSandbox, handle, given)


async def run_start_command(box: AsyncGuest, built: Defaults) -> None:
    """Return once the template's ready command has passed. Its start command goes on."""
    if not (start := built.start):
        return
    where: Any = {"user": built.user, "workdir": None if built.has_workdir else "~"}
    job = None
    if start.command:
        command, kept = _shell(start.command), readiness.KEPT_OUTPUT
        job = await box.spawn(command, detach=True, max_output=kept, **where)
    await readiness.wait_until_ready(job, partial(_passes, box, start.ready, where), start.ready)


async def share_env(box: AsyncGuest, env: Mapping[str, str]) -> None:
    await box.files.write(ENV_FILE, msgspec.json.encode(env), mode=0o600, user="0:0")


async def _passes(box: AsyncGuest, command: str, where: Any) -> bool:
    if not (found := _WAIT_FOR_PORT.fullmatch(command)):
        return not (await box.run(_shell(command), max_output=0, **where)).exit_code
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with suppress(FileNotFoundError):
            sockets = await box.files.read(f"/proc/1/net/{table}", length=1 << 20)
            # Its own address and port, and then a peer that is no one.
            if re.search(rb":%04X 0+:0000 " % int(found[1] or found[2]), sockets):
                return True
    return False


def _shell(command: str) -> Sequence[str]:
    return [*LOGIN_BASH, command]
