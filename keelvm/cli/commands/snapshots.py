"""The commands that save a running sandbox."""

from collections.abc import Sequence

import click

from vsock_rpc.internal import format_size, run_blocking

from ...blocking import Sandbox
from ...errors import SandboxError
from ...home import snapshots
from ...home.folders import Folder
from .. import params
from ..output import moment, say, show_json, show_table


@click.group()
def snapshot() -> None:
    """Save sandboxes, to start copies with `keelvm start NAME --from SNAPSHOT`."""


@snapshot.command()
@params.name_argument
@click.argument("snapshot", shell_complete=params.snapshot_names)
def create(name: str, snapshot: str) -> None:
    """Save a sandbox's memory and disk. It goes on running."""
    with Sandbox.connect(name) as box:
        box.snapshot(snapshot)
    say(f"saved {snapshot} ({format_size(snapshots.space_used(snapshots.path_of(snapshot)))})")


@snapshot.command()
@params.name_argument
@click.argument("snapshot", shell_complete=params.snapshot_names)
@click.option("--cold", is_flag=True, help="Boot its disk, without the saved memory.")
def restore(name: str, snapshot: str, cold: bool) -> None:
    """Take a sandbox back to a snapshot. All that came after it is discarded."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.restore(snapshot, cold=cold)
    say(f"{name} is back at {snapshot}")


@snapshot.command()
@params.json_option
def ls(as_json: bool) -> None:
    """List snapshots."""
    found = Sandbox.list_snapshots()
    if as_json:
        show_json(found)
        return
    rows = [
        (s.name, s.sandbox, moment(s.created), format_size(s.size), f"{s.vmm} {s.vmm_version}")
        for s in found
    ]
    show_table(("NAME", "SANDBOX", "CREATED", "SIZE", "VMM"), rows)


@snapshot.command()
@click.argument(
    "names", nargs=-1, required=True, metavar="SNAPSHOT...", shell_complete=params.snapshot_names
)
def rm(names: Sequence[str]) -> None:
    """Delete a snapshot. Its copies are not affected."""
    for path in {snapshots.existing(name) for name in names}:
        snapshots.remove(path)


@click.command()
@params.name_argument
@click.argument("copies", nargs=-1, required=True, metavar="NEW...")
def fork(name: str, copies: Sequence[str]) -> None:
    """Start copies of a running sandbox as it is now, with its jobs."""
    targets = [Folder.named(new) for new in dict.fromkeys(copies)]
    if taken := next((folder.name for folder in targets if not folder.is_new()), None):
        raise SandboxError(f"there is a sandbox named {taken!r} already")
    with Sandbox.connect(name) as box:
        for copy in run_blocking(lambda: box._inner._fork(targets)):
            Sandbox(copy).close()
    say(f"ready: {', '.join(folder.name for folder in targets)}")


@click.command()
@params.name_argument
def pause(name: str) -> None:
    """Move a sandbox's memory to disk. Its jobs go on when it is resumed."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.pause()


@click.command()
@params.name_argument
@click.option("--cold", is_flag=True, help="Boot the disk, without the saved memory.")
def resume(name: str, cold: bool) -> None:
    """Go on with a paused sandbox."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.resume(cold=cold)
