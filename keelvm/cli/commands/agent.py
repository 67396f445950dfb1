"""`keelvm agent`."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from vsock_rpc import Job
from vsock_rpc.internal import printable_lines, run_blocking

from ...agents import run as runs
from ...agents.records import Attempt
from ...agents.run import Run
from ...agents.task import MAX_PROMPT, Task
from ...agents.worker import Worker
from .. import attempts, params, secret_commands, terminal, vm
from ..output import say, show_json, write


class _AgentCommand(click.Command):
    """What follows `--` is the agent's, also where there is no prompt before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["arguments"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- THE AGENT'S OWN ARGUMENTS]"]


@click.command(cls=_AgentCommand)
@click.argument("agent")
@click.argument("prompt", required=False)
@click.option("--name", help="Keep the sandbox under this name, or go back to it.")
@click.option("--attempts", type=int, metavar="N", help="Fork it, for a branch from each.")
@click.option("--setup", metavar="CMD", help="Run this once, before the agent.")
@click.option(
    "--setup-allow", multiple=True, metavar="RULE", help="For that, or none.  [default: downloads]"
)
@click.option("--check", metavar="CMD", help="Run this on each attempt's work.")
@click.option("--branch", metavar="NAME", help="[default: keelvm/NAME]")
@click.option("-C", "repo", type=Path, metavar="DIR", help="Your repository.  [default: .]")
@params.include_option
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="For the agent.")
@params.json_option
@vm.options
def agent(setup_allow: Sequence[str], env: Sequence[str], as_json: bool, **given: Any) -> int:
    """Run a coding agent on a private clone of this repository, and get a branch back.

    AGENT is claude, codex, gemini, opencode, mini-swe-agent or one of your own, with @VERSION if
    you like. Without a PROMPT, it opens its own interface. A PROMPT of - is read from stdin.
    """
    options = vm.take(given, given["name"])
    if given["prompt"] == "-":
        given["prompt"] = os.fsdecode(sys.stdin.buffer.read(MAX_PROMPT + 1))
    extra = [rule for rule in setup_allow if rule != "none"] if setup_allow else None
    variables = params.environment((), env)
    task = Task(**given, setup_allow=extra, env=variables, host=None, options=options)
    size = terminal.size() if os.isatty(0) and os.isatty(1) else None

    def report(worker: Worker, text: str | None) -> None:
        with _unless_no_one_reads():
            if len(run.workers) == 1:
                attempts.tell(worker, text)
            elif not os.isatty(2):
                attempts.tell_state(worker, text)

    with runs.opened(task, terminal=size, report=report) as run:
        again = f"keelvm agent {shlex.quote(os.fspath(task.agent))} --name"
        run.prepare(_show_set_up)
        try:
            results = _attend(run, again)
        except BaseException as error:
            # Whoever closes a terminal has not asked the agent to stop.
            if not (isinstance(error, SystemExit) and error.code == 128 + signal.SIGINT):
                _leave_running(run)
                raise
            say("stopping, which keeps the work")
            run_blocking(run.halt)
            say(f"to go on: {again} {run.name}")
            raise
    if results is None:
        _leave_running(run)
        say(f"detached; to return: {again} {run.name}")
        return 0
    if as_json:
        show_json(results)
    else:
        attempts.show_results(results, again, has_check=bool(run.workers[0].record.check))
    if all(result.problem for result in results):
        return 125
    good = (r.exit_code == 0 and r.check_passed is not False and not r.problem for r in results)
    return int(not any(good))


def _unless_no_one_reads() -> AbstractContextManager[None]:
    """The run goes on then. `write` would exit, which in the event loop's thread ends that loop."""
    return suppress(OSError, SystemExit)


def _show_set_up(data: bytes) -> None:
    with _unless_no_one_reads():
        write(2, printable_lines(data.decode(errors="replace")).encode())


def _leave_running(run: Run) -> None:
    for worker in run.workers:
        if worker.box and not worker.ended:
            with suppress(*runs.FAILURES):
                secret_commands.hand_over(worker.name, run.access.secrets)


def _attend(run: Run, again: str) -> list[Attempt] | None:
    """None if the user has detached."""
    say(
        f"if you are cut off: {again} {run.name}"
        if run.plan.is_new
        else f"going back to {run.name}"
    )
    if len(run.workers) > 1 or run.task.prompt or not run.terminal:
        is_live = len(run.workers) > 1 and os.isatty(2)
        with attempts.live_table(run.workers) if is_live else nullcontext():
            return run_blocking(run.unattended)
    [worker] = run.workers
    box = run_blocking(partial(run.boot, worker))
    shared = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    turn = worker.record.turn
    job = run_blocking(partial(worker.take_turn, box, None, shared | run.access.env, run.terminal))
    if worker.record.prompt:
        run_blocking(partial(worker.follow, box, job))
    elif job:
        if worker.record.turn == turn:
            terminal.redraw(Job(job))
        if not terminal.join(Job(job), stdin=True, terminal=True, detachable=True):
            return None
    try:
        run_blocking(partial(worker.finish, box, run.repository))
    except runs.FAILURES as error:
        worker.fail(error)
    return [worker.result]
