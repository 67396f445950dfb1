"""The commands through which OpenSSH reaches a sandbox."""

import os

import anyio
import click

from ...errors import require_extra
from ...sandbox import AsyncSandbox
from ..output import write


@click.command("ssh-config")
def ssh_config() -> None:
    """Print a block for ~/.ssh/config, with which `ssh NAME.keelvm` works."""
    require_extra("ssh", "ssh", ["asyncssh"])
    from ...server.ssh import config

    write(1, os.fsencode(config.block() + "\n"))


@click.command("ssh-proxy", hidden=True)
@click.argument("host")
def ssh_proxy(host: str) -> None:
    """Serve SSH for the sandbox NAME.keelvm on stdin and stdout, as ssh's ProxyCommand."""
    require_extra("ssh", "ssh", ["asyncssh"])
    from ...server.ssh import config, server

    async def serve() -> None:
        async with AsyncSandbox.connect(host.removesuffix(config.SUFFIX)) as box:
            await server.serve(box)

    anyio.run(serve, backend="asyncio")
