"""Running the API."""

import fcntl
import socket
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack

import uvicorn
from starlette.applications import Starlette

from vsock_rpc.internal import helper_tasks

from ...config.generated import VmOptions
from ...errors import SandboxError
from ...home import subfolder
from ...pool import AsyncPool
from . import control, envd, stored
from .fleet import Fleet

_KEEP_ALIVE = 330  # Longer than a client keeps a connection, so that it is never ours to close.


async def serve(
    port: int,
    options: VmOptions,
    images: Mapping[str, str],
    limit: int,
    pool_size: int,
    on_ready: Callable[[Mapping[str, str]], None],
) -> None:
    """`on_ready` gets the environment that leads the SDK here. Sandboxes outlive this."""
    with open(subfolder("e2b") / "lock", "a") as lock, _listen(port) as listener:  # noqa: ASYNC230
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError("another `keelvm serve` is running on this KEELVM_HOME") from None
        key, fleet = stored.api_key(), Fleet(options, images, limit)
        app = Starlette(routes=[*envd.routes(fleet), *control.routes(fleet, key)])
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # Signed URLs would be in it.
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=1,
        )
        await fleet.recover()
        async with helper_tasks() as group, AsyncExitStack() as stack:
            group.start_soon(fleet.expire_forever)
            await fleet.warm_up()
            if pool_size:
                fleet.pool = await stack.enter_async_context(AsyncPool(pool_size, **options))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            on_ready(
                {
                    "E2B_API_URL": url,
                    "E2B_SANDBOX_URL": url,
                    "E2B_API_KEY": key,
                    "E2B_DOMAIN": "localhost",
                }
            )
            await uvicorn.Server(config).serve([listener])


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise SandboxError(f"cannot listen on port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
