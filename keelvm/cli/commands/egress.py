"""`keelvm egress`."""

import json
import sys
import termios
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import click
import msgspec

from vsock_rpc.internal import printable, run_blocking

from ...attending.asking import Answer
from ...blocking import Sandbox
from ...config.rules import HTTPS_PORT
from ...egress import log as egress_log
from ...egress import recording
from ...egress.approvals import EgressRequest
from ...egress.log import EgressRecord
from ...home import logfiles
from ...hosts.base import Handle
from ...hosts.local import LocalHandle
from ...sandbox import handle_of
from .. import params, selecting
from ..output import moment, say, show, show_table, write

_HEADER = ("TIME", "STATUS", "METHOD", "TO", "PROBLEM")
_POLL, _REMOTE_POLL = 0.2, 2.0
_ANSWERS: dict[str, Answer] = {"o": "once", "a": "always", "d": "deny"}
_ANSWERS |= {answer: answer for answer in _ANSWERS.values()}
_SHOWN = 120  # Of a path, so that it cannot push the name off the screen.


@click.group()
def egress() -> None:
    """Change what a sandbox may reach, and see what it has asked for."""


@egress.command()
@params.name_argument
@click.argument("rules", nargs=-1, required=True, metavar="RULE...")
def allow(name: str, rules: Sequence[str]) -> None:
    """Add rules: NAME, *.NAME, NAME:PORT, http://NAME, or @FILE for a file of them."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.allow(*rules)


@egress.command()
@params.name_argument
@click.argument("hosts", nargs=-1, required=True, metavar="RULE...")
def deny(name: str, hosts: Sequence[str]) -> None:
    """Remove rules, and end the connections that they allowed."""
    with Sandbox.connect(name, stopped_ok=True) as box:
        box.deny(*hosts)


@egress.command()
@params.name_argument
def ask(name: str) -> None:
    """Allow or deny each refused request as it comes. The request waits up to 60 s."""

    def decide(request: EgressRequest) -> Answer:
        if not (answer := _prompt(request)):
            has_ended.set()
        return answer or "deny"

    has_ended = threading.Event()
    with Sandbox.connect(name) as box:
        box.ask(decide)
        say(f"waiting for what {name} is refused. Ctrl-C ends this")
        while not has_ended.wait(_REMOTE_POLL) and selecting.is_running(handle_of(box)):
            pass


@egress.command()
@params.name_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the sandbox stops.")
@click.option("--rules", "as_rules", is_flag=True, help="Print a file for --allow @FILE.")
@params.json_option
def log(name: str, follow: bool, as_rules: bool, as_json: bool) -> None:
    """List its requests and connections, allowed or not. As JSON, each is a line."""
    if as_rules and (follow or as_json):
        raise click.UsageError("--rules cannot go with --follow or --json")
    if follow:
        _follow(selecting.handle_of(name), as_json=as_json)
        return
    with Sandbox.connect(name, stopped_ok=True) as box:
        records = box.egress_log()
    if as_rules:
        write(1, recording.rule_file(records).encode())
    elif as_json:
        for record in records:
            show(_as_json(record))
    else:
        show_table(_HEADER, list(map(_as_row, records)))


def _prompt(request: EgressRequest) -> Answer | None:
    """None at the end of the input."""
    port = "" if request.port == HTTPS_PORT else f":{request.port}"
    path = request.path or ""
    what = f"{request.method} {path[:_SHOWN]}{'...' * (len(path) > _SHOWN)}"
    if not request.method:
        what = "a connection" if request.is_waiting else "a connection, which has failed already"
    # The name comes last and alone on its line, so no text of the guest's can pass for it.
    show(f"\n{what}\n  to {request.host}{port}")
    added = "this path" if ",only=" in request.rule else "the whole name"
    if request.rule.partition(",")[0].removeprefix("http://").startswith("*"):
        added += f", on {request.rule.partition(',')[0]}"
    choices = f"{'[o]nce, ' * request.is_waiting}[a]lways ({added}) or [d]eny"
    if sys.stdin.isatty():  # A key that was typed before this question does not answer it.
        termios.tcflush(0, termios.TCIFLUSH)
    while True:
        write(1, printable(f"Allow {choices}? ").encode())
        if not (line := _read_line()):
            return None
        if answer := _ANSWERS.get(line.decode(errors="replace").strip().lower()):
            return answer


def _read_line() -> bytes:
    """Unbuffered, since a thread that is inside `sys.stdin` at our exit would abort Python."""
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline(1024)


def _follow(handle: Handle, *, as_json: bool) -> None:
    def show_row(cells: Sequence[object]) -> None:
        show(printable("{!s:15}  {!s:6}  {!s:7}  {}  {}".format(*cells).rstrip()))

    if not as_json:
        show_row(_HEADER)
    for record in (
        _local_records(handle) if isinstance(handle, LocalHandle) else _remote_records(handle)
    ):
        show(_as_json(record)) if as_json else show_row(_as_row(record))


def _local_records(handle: LocalHandle) -> Iterator[EgressRecord]:
    with closing(logfiles.follow(handle.folder.egress_log)) as batches:
        while handle.folder.exists():
            is_last = not handle.folder.in_use()  # Asked first, so that the last lines are read.
            yield from egress_log.parse(next(batches))
            if is_last:
                return
            time.sleep(_POLL)


def _remote_records(handle: Handle) -> Iterator[EgressRecord]:
    seen: set[str] = set()
    while True:
        is_last = not run_blocking(handle.is_running)
        records = {_as_json(record): record for record in run_blocking(handle.egress_log)}
        yield from (record for text, record in records.items() if text not in seen)
        if is_last:
            return
        seen = {*records}
        time.sleep(_REMOTE_POLL)


def _as_json(record: EgressRecord) -> str:
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":"))


def _as_row(record: EgressRecord) -> tuple[object, ...]:
    status, method = record.status or "-", record.method or "-"
    return moment(record.time), status, method, record.target, record.problem or record.note or ""
