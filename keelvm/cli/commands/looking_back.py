"""The commands that show what a sandbox has done. It need not be running."""

import json
import posixpath
from collections.abc import Sequence

import click
import msgspec

from vsock_rpc.internal import printable

from ...blocking import Sandbox
from ...history import HistoryRecord
from .. import params
from ..output import moment, show, show_json, show_table

_LETTERS = {"added": "A", "changed": "C", "removed": "D"}
_SHOWN = 200  # Of a command. JSON has the rest.


@click.command()
@params.name_argument
@click.option(
    "--only", type=click.Choice(["job", "request", "event"]), multiple=True, help="Just this kind."
)
@params.json_option
def history(name: str, only: Sequence[str], as_json: bool) -> None:
    """List a sandbox's jobs, requests, starts and stops. As JSON, each is a line."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        records = [record for record in box.history() if record.kind in (only or [record.kind])]
    if as_json:
        for record in records:
            show(json.dumps(msgspec.to_builtins(record), separators=(",", ":")))
    else:
        show_table(("TIME", "KIND", "USER", "OUTCOME", "TOOK", "WHAT"), [*map(_row, records)])


def _row(record: HistoryRecord) -> list[object]:
    outcome = (record.outcome or "running" * (record.kind == "job")).replace("_", " ")
    code = "" if record.code is None else f" {record.code}"
    took = "" if record.seconds is None else f"{record.seconds:.2f} s"
    text = record.text[:_SHOWN] + "..." * (len(record.text) > _SHOWN)
    return [moment(record.time), record.kind, record.user or "", outcome + code, took, text]


@click.command()
@params.name_argument
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@params.json_option
def diff(name: str, paths: Sequence[str], as_json: bool) -> None:
    """List the files that were added (A), changed (C) or deleted (D), against the image."""
    tops = tuple(posixpath.normpath(f"/{path.lstrip('/')}").rstrip("/") + "/" for path in paths)
    with Sandbox.connect(name, stopped_ok=True) as box:
        found = [change for change in box.changes() if f"{change.path}/".startswith(tops or "")]
    if as_json:
        show_json(found)
    else:
        for change in found:
            show(f"{_LETTERS[change.kind]} {printable(change.path)}")
