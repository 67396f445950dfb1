"""`keelvm df` and `keelvm prune`."""

from collections import Counter
from collections.abc import Sequence

import click

from vsock_rpc.internal import format_size

from ...home import prune as pruning
from ...home import usage
from .. import params
from ..output import say, show, show_json, show_table


@click.command()
@params.json_option
def df(as_json: bool) -> None:
    """Show the room that keelvm takes on this machine, by kind."""
    rows, limit = usage.by_kind(), pruning.limit()
    if as_json:
        show_json(rows)
        return
    sizes = [(row.size, row.shared, row.freeable) for row in rows]
    names = [(row.kind, "-" if row.count is None else row.count) for row in rows]
    table = zip([*names, ("total", "-")], [*sizes, map(sum, zip(*sizes, strict=True))], strict=True)
    header = "KIND", "COUNT", "SIZE", "SHARED", "FREEABLE"
    show_table(header, [(*name, *map(format_size, numbers)) for name, numbers in table])
    show(f"\nWhat is freeable is kept within {format_size(limit)} ({pruning.LIMIT_VARIABLE}).")


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(pruning.KINDS), metavar="[KIND]...")
@click.option("-n", "--dry-run", is_flag=True, help="Only say what would be freed.")
@click.option("--refresh", is_flag=True, help="First download Debian's packages again.")
def prune(kinds: Sequence[str], dry_run: bool, refresh: bool) -> None:
    """Remove what no sandbox or snapshot uses. Named images stay.

    KIND is `images` (with their layers and Dockerfiles' steps), `warm` (guests kept for warm
    starts), `parts` (older kernels, runtimes and downloads) or `disks` (what removed snapshots have
    left in sandboxes' disks). By default it is all of them.
    """
    if dry_run and refresh:
        raise click.UsageError("--refresh changes the cache, so it does not go with --dry-run")
    kinds = kinds or pruning.KINDS
    if dry_run:
        found = pruning.unused(kinds)
        counts = Counter(spare.kind for spare in found)
        rows = [(k, n, sum(s.size for s in found if s.kind == k)) for k, n in counts.items()]
        show_table(("KIND", "COUNT", "SIZE"), [(k, n, format_size(size)) for k, n, size in rows])
        merging = ", and whatever merging disks frees" * ("disks" in kinds)
        say(f"would free {format_size(sum(spare.size for spare in found))}{merging}")
        return
    if refresh:
        pruning.refresh_cache()
    say(f"freed {format_size(pruning.remove_unused(kinds))}")
