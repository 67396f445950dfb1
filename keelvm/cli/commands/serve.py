"""`keelvm serve`."""

import resource
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
import click

from ...config import ports, rules
from ...errors import require_extra
from .. import vm
from ..output import say, show

_PER_SANDBOX = ("lifetime", "idle_timeout", "snapshot", "cold")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--port", type=click.IntRange(0, 0xFFFF), default=8024, show_default=True)
@click.option("--listen", default="127.0.0.1", metavar="ADDRESS", show_default=True)
@click.option("--tls-cert", type=_FILE, help="In PEM, for *.DOMAIN. Needed beyond loopback.")
@click.option("--tls-key", type=_FILE, help="In PEM, unless the certificate's file has it.")
@click.option("--domain", default="localhost", show_default=True, help="Ports are PORT-ID.DOMAIN.")
@click.option("--max-sandboxes", type=click.IntRange(1), default=20, show_default=True)
@click.option("--template", "templates", multiple=True, metavar="NAME=IMAGE", help="Besides base.")
@click.option(
    "--pool", type=click.IntRange(0), default=0, metavar="N", help="Keep N of base waiting."
)
@vm.options
def serve(
    port: int,
    listen: str,
    tls_cert: Path | None,
    tls_key: Path | None,
    domain: str,
    max_sandboxes: int,
    templates: Sequence[str],
    pool: int,
    **arguments: Any,
) -> None:
    """Serve E2B's API. The VM options are those of every sandbox."""
    require_extra("serve", "e2b", ["python-multipart", "starlette", "uvicorn", "wsproto"])
    from ...server.e2b import server
    from ...server.listening import Place

    options = vm.take(arguments)
    if any(options.get(name) for name in _PER_SANDBOX):
        raise click.UsageError("each create says how long its sandbox lives, and from what")
    ports.check_shareable(options.get("ports") or ())
    images = {name: image for name, _, image in (text.partition("=") for text in templates)}
    if not all([*images, *images.values()]) or "base" in images:
        raise click.UsageError("--template takes NAME=IMAGE, and the image of base is --image")
    if tls_key and not tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    place, domain = Place(listen, port, tls_cert, tls_key), rules.parse_name(domain)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    settings = server.Settings(place, domain, options, images, max_sandboxes, pool)
    anyio.run(server.serve, settings, _announce)


def _announce(env: Mapping[str, str]) -> None:
    show("\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items()))
    say("serving; sandboxes outlive this command, and expire on time without it")
    # The server passes these on once it has stopped, and its requests are still being ended then.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
