"""The commands that make, list and remove sandboxes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from vsock_rpc import GuestError
from vsock_rpc.internal import format_size, printable_lines

from ...blocking import Sandbox
from ...errors import NotRunning
from ...home.folders import Folder
from ...home.listing import describe
from ...home.prune import refresh_cache, remove_unused
from .. import params, refusals, vm
from ..output import say, show_json, show_table, write
from . import jobs


@click.command(context_settings={"allow_interspersed_args": False})
@vm.options
@params.exec_options
@click.argument("command", nargs=-1, required=True)
def run(command: Sequence[str], **options: Any) -> int:
    """Run COMMAND in a throwaway VM."""
    if options["detach"]:
        raise click.UsageError("a throwaway VM ends with this command: use start, then exec -d")
    machine = vm.take(options)
    options = jobs.with_environment(**options)
    with Sandbox.start(**machine) as box:
        execute = partial(jobs.execute, box, command, detachable=False, **options)
        return refusals.explained(box, execute, is_kept=False)


@click.command()
@click.argument("name")
@vm.options
def start(name: str, **options: Any) -> None:
    """Create a sandbox, or boot its disk again. Options are remembered."""
    Sandbox.start(name, **vm.take(options)).close()
    say(f"{name} is ready")


@click.command()
@click.argument("name")
@params.duration_option("--lifetime", "At least this long from now. 0 lifts the limit.")
@params.duration_option("--idle-timeout", "At least this long. 0 lifts the limit.")
def extend(name: str, lifetime: float | None, idle_timeout: float | None) -> None:
    """Give a running sandbox more time. It never gets less."""
    if lifetime is None and idle_timeout is None:
        raise click.UsageError("give --lifetime or --idle-timeout")
    with Sandbox.connect(name) as box:
        box.extend(lifetime, idle_timeout=idle_timeout)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("-f", "--force", is_flag=True, help="Pull the plug. Unsynced writes are lost.")
def stop(names: Sequence[str], force: bool) -> None:
    """Shut a sandbox down. Its disk stays."""
    for box in [Sandbox.connect(name, stopped_ok=True) for name in names]:
        box.stop(force=force)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("-f", "--force", is_flag=True, help="Even if it is running.")
def rm(names: Sequence[str], force: bool) -> None:
    """Delete a sandbox and its disk."""
    for folder in [Folder.existing(name) for name in names]:
        if force:
            Sandbox.connect(folder.name, stopped_ok=True).remove()
        else:
            folder.remove()


@click.command()
@params.json_option
def ls(as_json: bool) -> None:
    """List sandboxes."""
    boxes = Sandbox.list()
    if as_json:
        show_json(boxes)
        return
    rows = [(b.name, b.state, b.cpus, format_size(b.memory), ",".join(b.harnesses)) for b in boxes]
    show_table(("NAME", "STATE", "CPUS", "MEMORY", "HARNESSES"), rows)


@click.command()
@click.argument("name")
def inspect(name: str) -> None:
    """Print a sandbox's settings and, if it runs, the guest's state, as JSON."""
    if not (info := describe(Folder.existing(name))):
        raise NotRunning(f"sandbox {name!r} is still being made")
    guest = services = None
    if info.state == "running":
        try:
            with Sandbox.connect(name) as box:
                guest, services = box.info(), box.services()
        except GuestError as error:  # The VMM's pid matters most when the guest is stuck.
            say(str(error))
    show_json({**structs.asdict(info), "guest": guest, "services": services})


@click.command()
@click.argument("name")
def console(name: str) -> None:
    """Print the console's output since the last boot, with escape codes as text."""
    text = Folder.existing(name).console().decode(errors="backslashreplace")
    write(1, printable_lines(text).encode())


@click.command()
@click.argument("name")
@params.output_option
def export(name: str, output: Path) -> None:
    """Write a sandbox's whole root as a tar, which `keelvm build image` takes."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.export(output)
    say(f"wrote {output} ({format_size(output.stat().st_size)})")


@click.command()
@click.option("--refresh", is_flag=True, help="First download Debian's packages again.")
def prune(refresh: bool) -> None:
    """Remove images, disks and built parts that no sandbox or snapshot uses."""
    if refresh:
        refresh_cache()
    say(f"freed {format_size(remove_unused())}")
