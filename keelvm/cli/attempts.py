"""Showing an agent's attempts while they run, and their results."""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vsock_rpc.internal import printable

from ..agents.records import Attempt
from ..agents.worker import Worker
from .output import say, show_table, write

_MAX_NAMED = 8


def tell(worker: Worker, text: str | None) -> None:
    """For a lone attempt: all that its agent says."""
    if text:
        write(2, f"{text}\n".encode(errors="backslashreplace"))


def tell_state(worker: Worker, text: str | None) -> None:
    """For several attempts, where there is no terminal for a table."""
    if text is None:
        say(f"{worker.name} is {worker.state}".replace("is failed", "has failed"))


@contextmanager
def live_table(workers: Sequence[Worker]) -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.table import Column, Table
    from rich.text import Text

    def draw() -> Table:
        now = Column("NOW", ratio=1, no_wrap=True, overflow="ellipsis")
        table = Table("ATTEMPT", Column("STATE", width=8), "TIME", now, box=None, pad_edge=False)
        table.expand = True
        for worker in workers:
            seconds = int((worker.ended or time.monotonic()) - worker.began) if worker.began else 0
            last = printable(" ".join(worker.activity[:300].split()))
            table.add_row(
                worker.name, worker.state, f"{seconds // 60}:{seconds % 60:02}", Text(last)
            )
        return table

    with Live(get_renderable=draw, console=Console(stderr=True), transient=True):
        yield


def show_results(results: Sequence[Attempt], command: str, *, has_check: bool) -> None:
    """`command` with a name goes back to an attempt."""
    header = ["BRANCH", "FILES", "LINES", "AGENT", *["CHECK"] * has_check, "TRANSCRIPT"]
    rows = []
    for result in results:
        ending = {None: "cut short", 0: "ok"}.get(result.exit_code, f"exit {result.exit_code}")
        check = {None: "-", True: "passed", False: "failed"}[result.check_passed]
        branch = result.branch or ("-" if result.problem else "(no change)")
        changes = [branch, result.files, f"+{result.added} -{result.removed}"]
        rows.append([*changes, ending, *[check] * has_check, _short(result.transcript)])
    show_table(header, rows)
    if refused := list(dict.fromkeys(rule for result in results for rule in result.refused)):
        named, more = refused[:_MAX_NAMED], len(refused) - _MAX_NAMED
        names = ", ".join(dict.fromkeys(rule.partition(",")[0] for rule in named))
        flags = " ".join(f"--allow {shlex.quote(rule)}" for rule in named)
        say(f"refused: {names}{f' and {more} more' * (more > 0)}. To allow that: {flags}")
    for result in results:
        if result.problem:
            say(f"{result.name}: {result.problem}")
        if result.left_behind:
            say(f"{result.name} has work that no branch can carry: {', '.join(result.left_behind)}")
        if result.is_kept:
            say(f"to go on: {command} {result.name}    to delete it: keelvm rm -f {result.name}")


def _short(path: str | None) -> str:
    if path and Path(path).is_relative_to(home := Path.home()):
        return os.path.join("~", Path(path).relative_to(home))
    return path or "-"
