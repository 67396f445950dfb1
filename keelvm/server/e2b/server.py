"""Running the API."""

import fcntl
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import NamedTuple

from vsock_rpc.internal import helper_tasks

from ...config.generated import VmOptions
from ...errors import SandboxError
from ...home import subfolder
from ...pool import AsyncPool
from .. import keys, listening
from . import control, envd
from .fleet import Fleet
from .http import web
from .routing import Router
from .starting import Starter
from .templates import routes as template_routes
from .templates.builds import Builds
from .templates.catalog import Catalog

# Each watch and each running command takes a connection, and by default the SDKs stop at 200.
_CLIENT_LIMITS = {"E2B_ENVD_RPC_CONNECTIONS": "2000", "E2B_MAX_CONNECTIONS": "2000"}


class Settings(NamedTuple):
    place: listening.Place
    domain: str
    options: VmOptions  # Of every sandbox.
    images: Mapping[str, str]  # The templates that the operator offers besides `base`.
    max_sandboxes: int
    pool_size: int


async def serve(settings: Settings, on_ready: Callable[[Mapping[str, str]], None]) -> None:
    """`on_ready` gets the environment that leads the SDK here. Sandboxes outlive this."""
    folder, place = subfolder("e2b"), settings.place
    with open(folder / "lock", "a") as lock, listening.listen(place) as listener:  # noqa: ASYNC230
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError("another `keelvm serve` is running on this KEELVM_HOME") from None
        key, port = keys.load(folder / "key"), listener.getsockname()[1]
        domain = settings.domain + f":{port}" * (port != (443 if place.certificate else 80))
        async with helper_tasks() as group, AsyncExitStack() as stack:
            starter = Starter(settings.options, settings.images)
            builds = Builds(Catalog(), starter, group)
            fleet = Fleet(starter, builds, settings.max_sandboxes, group)
            api = [
                *template_routes.for_uploads(builds, key),
                *web.with_key(key, builds, template_routes.ROUTES),
                *web.with_key(key, fleet, control.ROUTES),
            ]
            http = listening.server_for(Router(fleet, key, domain, envd.routes(fleet), api), place)
            await fleet.recover()
            group.start_soon(fleet.expiry.run)
            await starter.warm_up()
            if settings.pool_size:
                pool = AsyncPool(settings.pool_size, **settings.options)
                starter.pool = await stack.enter_async_context(pool)
            if place.certificate:
                env = {"E2B_API_KEY": key, "E2B_DOMAIN": domain}
            else:
                env = dict.fromkeys(
                    ["E2B_API_URL", "E2B_SANDBOX_URL"], listening.local_url(listener)
                )
                env |= {"E2B_API_KEY": key, "E2B_DOMAIN": settings.domain}
            on_ready(env | _CLIENT_LIMITS)
            await http.serve([listener])
