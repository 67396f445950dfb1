"""The commands that save a running sandbox."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import click

from vsock_rpc.internal import format_size, run_blocking

from ... import hosts
from ...blocking import Sandbox
from ...config.labels import match
from ...errors import NoSuchSnapshot
from ...home import check_name
from ...home.listing import SnapshotInfo
from ...sandbox import handle_of
from .. import params, selecting
from ..output import age, say, show_json, show_table


@click.group()
def snapshot() -> None:
    """Save sandboxes, to start copies with `keelvm start NAME --from SNAPSHOT`."""


@snapshot.command()
@params.name_argument
@click.argument("snapshot", shell_complete=params.snapshot_names)
@click.option("-l", "--label", "labels", multiple=True, metavar="KEY=VALUE", help="To find it by.")
def create(name: str, snapshot: str, labels: Sequence[str]) -> None:
    """Save a sandbox's memory and disk. It stays running, paused or stopped."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.snapshot(snapshot, labels=dict(text.partition("=")[::2] for text in labels))
    size = sum(info.size for info in Sandbox.list_snapshots() if info.name == snapshot)
    say(f"saved {snapshot} ({format_size(size)})")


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
@selecting.label_option
@params.json_option
def ls(labels: Mapping[str, str | None], as_json: bool) -> None:
    """List snapshots."""
    found = [info for info in Sandbox.list_snapshots() if match(info.labels, labels)]
    if as_json:
        show_json(found)
    else:
        header = "NAME SANDBOX IMAGE PARENT AGE USED SIZE VMM LABELS"
        show_table(header.split(), [[cell or "-" for cell in _row(info)] for info in found])


def _row(info: SnapshotInfo) -> list[object]:
    return [
        *(info.name, info.sandbox, info.source, info.parent),
        *(age(info.created), age(info.last_used), format_size(info.size)),
        f"{info.vmm} {info.vmm_version}" * info.has_memory,
        ",".join(f"{key}={value}" for key, value in info.labels.items()),
    ]


@snapshot.command()
@click.argument("name", metavar="SNAPSHOT", shell_complete=params.snapshot_names)
def inspect(name: str) -> None:
    """Print all about a snapshot, with the options that its copies get, as JSON."""
    if not (found := [info for info in Sandbox.list_snapshots() if info.name == name]):
        raise NoSuchSnapshot(f"no snapshot is named {name!r}")
    show_json(found[0])


@snapshot.command()
@click.argument(
    "names", nargs=-1, required=True, metavar="SNAPSHOT...", shell_complete=params.snapshot_names
)
def rm(names: Sequence[str]) -> None:
    """Delete a snapshot. Its copies are not affected."""
    for name in names:
        if not run_blocking(partial(hosts.find(None).has_snapshot, check_name(name))):
            raise NoSuchSnapshot(f"no snapshot is named {name!r}")
    for name in dict.fromkeys(names):
        Sandbox.remove_snapshot(name)


@snapshot.command()
@click.argument("name", metavar="SNAPSHOT", shell_complete=params.snapshot_names)
@params.output_option
@click.option("--without-image", is_flag=True, help="For a host that has the same image.")
def export(name: str, output: Path, without_image: bool) -> None:
    """Write a snapshot to a file, with all that it needs and any secret that its guest had."""
    run_blocking(
        lambda: hosts.find(None).export_snapshot(name, output, "image" if without_image else None)
    )
    say(f"wrote {output} ({format_size(output.stat().st_size)})")


@snapshot.command("import")
@click.argument("file", type=params.FILE)
@click.option("--name", help="[default: the one that it had]")
@click.option("--trust", is_flag=True, help="Keep its options that name something of this host's.")
def import_(file: Path, name: str | None, trust: bool) -> None:
    """Make a snapshot from an exported file."""
    name = run_blocking(lambda: hosts.find(None).import_snapshot(file, name, trust=trust))
    say(f"imported {name}")
    if dropped := next(
        (info.dropped for info in Sandbox.list_snapshots() if info.name == name), []
    ):
        fix = "Give what it needs when you start it or, if the file is your own, pass --trust"
        say("\n  ".join(["it would have had these of this host, so they were dropped:", *dropped]))
        say(fix)


@click.command()
@params.name_argument
@click.argument("copies", nargs=-1, required=True, metavar="NEW...")
def fork(name: str, copies: Sequence[str]) -> None:
    """Start copies of a running sandbox as it is now, with its jobs."""
    names = [check_name(new) for new in dict.fromkeys(copies)]
    with Sandbox.connect(name) as box:
        run_blocking(lambda: handle_of(box).fork(names))
    say(f"ready: {', '.join(names)}")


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
