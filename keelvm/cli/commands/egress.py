"""`keelvm egress`."""

import json
from collections.abc import Sequence

import click
import msgspec

from ...blocking import Sandbox
from .. import params
from ..output import moment, show, show_table


@click.group()
def egress() -> None:
    """Change what a sandbox may reach, and see what it has asked for."""


@egress.command()
@click.argument("name")
@click.argument("rules", nargs=-1, required=True, metavar="HOST[=ADDRESS][,ca=FILE]...")
def allow(name: str, rules: Sequence[str]) -> None:
    """Let it reach HOST over HTTPS. *.example.com covers all names below that one."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.allow(*rules)


@egress.command()
@click.argument("name")
@click.argument("hosts", nargs=-1, required=True, metavar="HOST...")
def deny(name: str, hosts: Sequence[str]) -> None:
    """Remove rules, and cut what is under way by them."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.deny(*hosts)


@egress.command()
@click.argument("name")
@params.json_option
def log(name: str, as_json: bool) -> None:
    """List its requests, allowed or not. As JSON, each is a line."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        records = box.egress_log()
    if as_json:
        for record in records:
            show(json.dumps(msgspec.to_builtins(record), separators=(",", ":")))
        return
    rows = [
        (
            moment(r.time),
            r.status or "-",
            r.method or "-",
            f"{r.host or ''}{r.path or ''}",
            r.problem or "",
        )
        for r in records
    ]
    show_table(("TIME", "STATUS", "METHOD", "TO", "PROBLEM"), rows)
