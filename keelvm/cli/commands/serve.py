"""`keelvm serve`."""

import resource
import shlex
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import anyio
import click

from ...config import ports
from ...errors import require_extra
from .. import vm
from ..output import say, show

_PER_SANDBOX = ("lifetime", "idle_timeout", "snapshot", "cold")


@click.command()
@click.option("--port", type=click.IntRange(0, 0xFFFF), default=8024, show_default=True)
@click.option("--max-sandboxes", type=click.IntRange(1), default=20, show_default=True)
@click.option("--template", "templates", multiple=True, metavar="NAME=IMAGE", help="Besides base.")
@click.option(
    "--pool", type=click.IntRange(0), default=0, metavar="N", help="Keep N of base waiting."
)
@vm.options
def serve(
    port: int, max_sandboxes: int, templates: Sequence[str], pool: int, **arguments: Any
) -> None:
    """Serve E2B's API on loopback. The VM options are those of every sandbox."""
    require_extra("serve", "e2b", ["python-multipart", "starlette", "uvicorn"])
    from ...server.e2b import server

    options = vm.take(arguments)
    if any(options.get(name) for name in _PER_SANDBOX):
        raise click.UsageError("each create says how long its sandbox lives, and from what")
    ports.check_shareable(options.get("ports") or ())
    images = {name: image for name, _, image in (text.partition("=") for text in templates)}
    if not all([*images, *images.values()]) or "base" in images:
        raise click.UsageError("--template takes NAME=IMAGE, and the image of base is --image")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    anyio.run(server.serve, port, options, images, max_sandboxes, pool, _announce)


def _announce(env: Mapping[str, str]) -> None:
    show("\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items()))
    say("serving; sandboxes outlive this command, and expire on time without it")
    # The server passes these on once it has stopped, and its requests are still being ended then.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
