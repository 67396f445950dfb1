"""`keelvm desktop`."""

import time

import click

from vsock_rpc.internal import run_blocking

from ...blocking import Sandbox
from ...sandbox import handle_of
from .. import params
from ..output import say, show

_POLL = 2


@click.command()
@params.name_argument
@click.option("--devtools", is_flag=True, help="Print the browser's DevTools address instead.")
def desktop(name: str, devtools: bool) -> None:
    """Print a URL at which to watch a sandbox's desktop, and take over."""
    with Sandbox.connect(name) as box:
        show(box.desktop.devtools_url() if devtools else box.desktop.view_url())
        say("whoever has that address controls the sandbox. It works until you press Ctrl-C")
        # Not until its VM ends, since the page is to outlast a restore or a pause.
        while (info := run_blocking(handle_of(box).describe)) and info.state != "stopped":
            time.sleep(_POLL)
        raise click.ClickException(f"{name} has stopped")
