"""The commands that move files and connections."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import click

from vsock_rpc.internal import format_size, run_blocking

from ...blocking import Sandbox
from ...sandbox import handle_of
from .. import params, selecting
from ..output import say, write

_REMOTE = re.compile(r"([A-Za-z0-9_][^/:]*):(.*)", re.DOTALL)
_HOST = r"(\[[^\]]+\]|[^:\[\]]+)"
_LOCAL_FORWARD = re.compile(
    rf"(?:{_HOST}:)?(\d{{1,5}}):(?:localhost:|127\.0\.0\.1:)?(\d{{1,5}}|/.+)"
)
_REVERSE_FORWARD = re.compile(rf"(\d{{1,5}}):{_HOST}:(\d{{1,5}})")


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("-L", "--follow-link", is_flag=True, help="If SOURCE is a symlink, go through it.")
@click.option("--outside-links", is_flag=True, help="Take symlinks that lead out of the copy.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out what matches.")
@click.option("--chown", metavar="USER[:GROUP]", help="Who gets the copy in the guest.")
@params.user_option
def cp(
    source: str,
    destination: str,
    follow_link: bool,
    outside_links: bool,
    exclude: Sequence[str],
    chown: str | None,
    user: str | None,
) -> None:
    """Copy a file or a folder. One side is NAME:PATH, which need not be running.

    As with docker cp, SOURCE goes into DESTINATION if that is a folder, and becomes it
    otherwise. SOURCE/. copies only a folder's content. Write ./a:b for a local name with a colon.
    """
    outward, inward = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    remote = outward or inward
    if not remote or (outward and inward):
        raise click.UsageError("exactly one of SOURCE and DESTINATION must be NAME:PATH")
    if "-" in (source, destination):
        raise click.UsageError("for standard streams, use keelvm exec -i with cat or tar")
    if chown and outward:
        raise click.UsageError("--chown is for a copy into the guest")
    path, handle = remote[2] or "~", selecting.handle_of(remote[1])

    async def copy() -> None:
        async with handle.visit() as guest:
            download = partial(guest.files.download, outside_links=outside_links)
            await (download if outward else partial(guest.files.upload, owner=chown))(
                path if outward else source,
                destination if outward else path,
                exclude=exclude,
                into=True,
                parents=False,
                follow=follow_link,
                progress=progress,
                user=user or ("0" if chown else None),
            )

    with _progress() as progress:
        run_blocking(copy)


@click.command()
@params.name_argument
@click.option(
    "-L",
    "local",
    multiple=True,
    metavar="[BIND:]HOSTPORT:GUESTPORT",
    help="Lead a host port to a guest port, or to a Unix socket's path.",
)
@click.option(
    "-R",
    "reverse",
    multiple=True,
    metavar="GUESTPORT:HOST:PORT",
    help="Lead a guest port to this one address.",
)
def forward(name: str, local: Sequence[str], reverse: Sequence[str]) -> None:
    """Forward ports until interrupted. Port 0 picks a free one."""
    if not local and not reverse:
        raise click.UsageError("give at least one -L or -R")
    inward = [_parse(_LOCAL_FORWARD, spec, "-L", "8080:80") for spec in local]
    outward = [_parse(_REVERSE_FORWARD, spec, "-R", "5432:localhost:5432") for spec in reverse]
    with Sandbox.connect(name) as box:
        for bind, port, target in inward:
            host = bind or "127.0.0.1"
            place = target if target.startswith("/") else int(target)
            listener = box.forward(place, int(port), host=host.strip("[]"))
            say(f"{host}:{listener.port} leads to {target} in {name}")
        for guest_port, host, port in outward:
            listener = box.reverse((host.strip("[]"), int(port)), int(guest_port))
            say(f"port {listener.port} in {name} leads to {host}:{port}")
        run_blocking(handle_of(box).wait_for_end)  # Asking the guest would keep it from idling.
        raise click.ClickException(f"{name} has stopped")


def _parse(pattern: re.Pattern[str], spec: str, option: str, example: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(spec)):
        raise click.BadParameter(f"{spec!r} is not of the form {example}", param_hint=option)
    return match.groups("")


@contextmanager
def _progress() -> Iterator[Callable[[int], None] | None]:
    began, line = time.monotonic(), ""

    def show(count: int) -> None:
        nonlocal line
        line = f"{format_size(count)}, {format_size(count / (time.monotonic() - began))}/s"
        write(2, f"\r{line}\x1b[K".encode())

    try:
        yield show if os.isatty(2) else None
    finally:
        if line:
            write(2, b"\n")
