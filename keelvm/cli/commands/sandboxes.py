"""The commands that make, stop and remove sandboxes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from vsock_rpc.internal import format_size, printable_lines, run_blocking

from ...blocking import Sandbox
from ...config import secrets
from ...config.options import BY_NAME
from ...errors import SandboxError, SandboxRemoved
from ...hosts.base import Handle
from ...hosts.local import LocalHandle
from ...sandbox import AsyncSandbox, handle_of
from .. import params, refusals, secret_commands, selecting, vm
from ..output import say, write
from . import jobs


@click.command(context_settings={"allow_interspersed_args": False})
@vm.options
@params.job_options
@click.argument("command", nargs=-1, required=True)
def run(command: Sequence[str], **options: Any) -> int:
    """Run COMMAND in a throwaway VM."""
    if options["detach"]:
        raise click.UsageError("a throwaway VM ends with this command: use start, then exec -d")
    machine = vm.take(options)
    # A snapshot has no mounts, so there the user matters only to the job.
    user = machine.pop("user", None) if machine.get("snapshot") else machine.get("user")
    options = jobs.with_environment(user=user or None, **options)
    with Sandbox.start(**machine) as box:
        execute = partial(jobs.execute, box, command, detachable=False, **options)
        return refusals.explained(box, execute, is_kept=False)


@click.command()
@params.name_argument
@vm.options
def start(name: str, **options: Any) -> None:
    """Create a sandbox, or boot its disk again. Options are remembered."""
    (box := Sandbox.start(name, **(machine := vm.take(options, name)))).close()
    secret_commands.hand_over(name, machine.get("secrets"))
    info = run_blocking(handle_of(box).describe)
    say(
        f"{name} is ready"
        + (f", and publishes {', '.join(info.ports)}" if info and info.ports else "")
    )


@click.command()
@params.name_argument
@params.duration_option("--lifetime", "At least this long from now. 0 lifts the limit.")
@params.duration_option("--idle-timeout", "At least this long. 0 lifts the limit.")
def extend(name: str, lifetime: float | None, idle_timeout: float | None) -> None:
    """Give a running sandbox more time. It never gets less."""
    if lifetime is None and idle_timeout is None:
        raise click.UsageError("give --lifetime or --idle-timeout")
    with Sandbox.connect(name) as box:
        box.extend(lifetime, idle_timeout=idle_timeout)


@click.command()
@params.name_argument
@click.option("--unlabel", multiple=True, metavar="KEY", help="Remove this label.")
@vm.options
def update(name: str, unlabel: Sequence[str], **arguments: Any) -> None:
    """Change a sandbox's options, at once or else at its next boot.

    Labels and secrets are added. --secret NAME takes a new value from your $NAME.
    """
    if not ((given := vm.take(arguments, name)) or unlabel):
        raise click.UsageError("give an option to change")
    with Sandbox.connect(name, stopped_ok=True) as box:
        later = box.update(unlabel=unlabel, **given)
        if is_running := selecting.is_running(handle_of(box)):
            secret_commands.hand_over(name, given.get("secrets"))
    for names, when in (([n for n in given if n not in later], "now"), (later, "at its next boot")):
        if names:
            flags = ", ".join(BY_NAME[option].long_flag for option in names)
            say(f"{when}: {flags}" + f" (keelvm restart {name})" * (is_running and names is later))


@click.command()
@selecting.options
@click.option("-f", "--force", is_flag=True, help="Pull the plug. Unsynced writes are lost.")
def stop(force: bool, **choice: Any) -> int:
    """Shut sandboxes down. Their disks stay."""
    chosen = selecting.select(**choice)
    return selecting.for_each(chosen, lambda handle: handle.stop(force=force))


@click.command()
@selecting.options
def restart(**choice: Any) -> int:
    """Shut sandboxes down, and boot their disks again."""

    async def stop_and_start(handle: Handle) -> None:
        if handle.is_throwaway:
            raise SandboxError(f"{handle.name!r} is a throwaway, which a stop would delete")
        specs = info.secrets if (info := await handle.describe()) else []
        if specs and not isinstance(handle, LocalHandle):
            raise SandboxError(f"{handle.name!r} has secrets: stop it, and start it with --secret")
        secrets.values(secrets.bindings(specs), {})  # Or it would stay stopped.
        await handle.stop(force=False)
        if not await handle.describe():
            raise SandboxRemoved(f"sandbox {handle.name!r} has been removed")
        await (await AsyncSandbox.start(handle.name, exist_ok=True)).aclose()
        say(f"{handle.name} is ready")

    return selecting.for_each(selecting.select(**choice), stop_and_start)


@click.command()
@selecting.options
@click.option("-f", "--force", is_flag=True, help="Even if they are running.")
def rm(force: bool, **choice: Any) -> int:
    """Delete sandboxes and their disks."""
    return selecting.for_each(selecting.select(**choice), lambda handle: handle.remove(force=force))


@click.command()
@params.name_argument
def console(name: str) -> None:
    """Print the console's output since the last boot, with escape codes as text."""
    text = run_blocking(selecting.handle_of(name).console).decode(errors="backslashreplace")
    write(1, printable_lines(text).encode())


@click.command()
@params.name_argument
@params.output_option
def export(name: str, output: Path) -> None:
    """Write a sandbox's whole root as a tar, which `keelvm build image` takes."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.export(output)
    say(f"wrote {output} ({format_size(output.stat().st_size)})")
