"""The commands that run and follow jobs."""

import errno
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from vsock_rpc import Job, JobInfo, NoSuchJob
from vsock_rpc.internal import seal_hint

from ...blocking import Sandbox
from ...login import LOGIN_SHELL
from .. import params, refusals, terminal
from ..output import moment, say, show, show_json, show_table


@click.command("exec", cls=params.NameThenCommand)
@params.user_option
@params.job_options
@params.name_argument
@click.argument("command", nargs=-1, required=True)
def exec_(name: str, command: Sequence[str], **options: Any) -> int:
    """Run COMMAND in a running sandbox. With -it, Ctrl-P Ctrl-Q detaches."""
    with Sandbox.connect(name) as box:
        run = partial(execute, box, command, **with_environment(**options))
        return refusals.explained(box, run, is_kept=True)


@click.command()
@params.user_option
@params.login_options
@params.name_argument
def shell(name: str, **options: Any) -> int:
    """Open a login shell. Ctrl-P Ctrl-Q detaches."""
    with Sandbox.connect(name) as box:
        options = with_environment(**options)
        return execute(box, LOGIN_SHELL, interactive=True, tty=os.isatty(0), **options)


@click.command()
@params.name_argument
@click.option("-a", "--all", "finished", is_flag=True, help="Also recent jobs that are over.")
@params.json_option
def ps(name: str, finished: bool, as_json: bool) -> None:
    """List a sandbox's running jobs, the detached ones that are over, and its services."""
    with Sandbox.connect(name) as box:
        services = {service.name: service for service in box.services()}
        jobs = box.jobs()
    newest = {service.job for service in services.values()}
    jobs = [
        job
        for job in jobs
        if finished or job.pids or (job.id in newest if job.service else job.detached)
    ]
    if as_json:
        of_job = {service.job: service for service in services.values()}
        show_json([structs.asdict(job) | {"service_info": of_job.get(job.id)} for job in jobs])
        return
    rows = [
        (job.id, job.pid, job.user, moment(job.started), _state(job), os.fsdecode(job.command)[:80])
        for job in jobs
    ]
    show_table(("JOB", "PID", "USER", "STARTED", "STATE", "COMMAND"), rows)
    if services:
        show("")
        states = [(s.name, s.state, s.restarts, s.problem or "") for s in services.values()]
        show_table(("SERVICE", "STATE", "RESTARTS", "LAST FAILURE"), states)


@click.command()
@params.name_argument
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
def logs(name: str, job: str, follow: bool) -> None:
    """Print the output that is kept of a job, or of all runs of a harness's service."""
    with Sandbox.connect(name) as box:
        *earlier, job = _runs(box, job)
        for run in earlier:
            with suppress(NoSuchJob):  # It has left the history meanwhile.
                terminal.copy_out(box.logs(run))
        terminal.copy_out(box.attach(job, max_output=0).chunks() if follow else box.logs(job))


@click.command()
@params.name_argument
@click.argument("job")
@click.option("--no-stdin", is_flag=True, help="Only watch.")
def attach(name: str, job: str, no_stdin: bool) -> int:
    """Join a job, starting with its recent output. Leaving does not end it."""
    with Sandbox.connect(name) as box:
        handle = box.attach(_runs(box, job)[-1], max_output=0)
        info = handle.info()
        if info.tty and not no_stdin and os.isatty(0):
            terminal.redraw(handle)
        stdin = info.stdin and not no_stdin
        if terminal.join(handle, stdin=stdin, terminal=info.tty and stdin, detachable=True):
            return _exit_code(handle)
        _say_detached(box, handle)
        return 0


@click.command()
@params.name_argument
@click.argument("job")
@click.option("-s", "--signal", "signal_name", metavar="SIGNAL", help="Only send this signal.")
@params.duration_option("--grace", "Between TERM and KILL.  [default: 2]")
def kill(name: str, job: str, signal_name: str | None, grace: float | None) -> None:
    """End a job and all that it started, and wait until they have gone."""
    number = None if signal_name is None else _signal_number(signal_name)
    with Sandbox.connect(name) as box:
        handle = box.attach(_runs(box, job)[-1])
        if number is not None:
            handle.signal(number)
        elif grace is not None:
            handle.kill(grace)
        else:
            handle.kill()


def with_environment(env: Sequence[str], env_file: Sequence[Path], **rest: Any) -> dict[str, Any]:
    return {"env": params.environment(env_file, env), **rest}


def execute(
    box: Sandbox,
    command: str | Sequence[str],
    *,
    interactive: bool,
    tty: bool,
    env: dict[str, str],
    detach: bool = False,
    detachable: bool = True,
    **options: Any,
) -> int:
    """However this is interrupted, closing `box` kills the job."""
    if tty:
        options["tty"] = terminal.size()
        env = {"TERM": os.environ["TERM"], **env} if os.environ.get("TERM") else env
    try:
        options |= {"env": env, "max_output": 1000}  # Its last words may call for a hint.
        job = box.spawn(command, stdin=interactive, detach=detach, **options)
    except OSError as error:
        if getattr(error, "operation", None) == "chdir":
            error.strerror = f"cannot be the workdir: {error.strerror}"
        if getattr(error, "operation", None) != "exec":
            raise
        say(f"{error.filename}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
    if detach:
        show(job.id)
    elif terminal.join(job, stdin=interactive, terminal=tty, detachable=detachable):
        return _exit_code(job)
    else:
        job.detach()
        _say_detached(box, job)
    return 0


def _exit_code(job: Job) -> int:
    result = job.wait()
    if result.outcome == "out_of_memory":
        say("the job was killed for using too much memory")
    last_words = (result.stderr or result.stdout).decode(errors="replace")
    if result.exit_code and (hint := seal_hint(last_words)):
        say(hint)
    return result.exit_code


def _say_detached(box: Sandbox, job: Job) -> None:
    say(f"detached; to return: keelvm attach {box.name} {job.id}")


def _runs(box: Sandbox, prefix: str) -> list[str]:
    """The job whose id starts so, or the runs of the service of that name."""
    jobs = box.jobs()
    ids = [job.id for job in jobs if prefix and job.id.startswith(prefix)]
    if prefix in ids:
        return [prefix]
    if runs := [job.id for job in jobs if job.service == prefix]:
        return runs
    if len(ids) == 1:
        return ids
    for service in box.services():
        if service.name == prefix:
            reason = service.problem or service.state
            raise NoSuchJob(f"harness {prefix!r} has no run to show: {reason}")
    problem = f"{len(ids)} jobs' ids start with" if ids else "no job"
    raise NoSuchJob(f"{problem} {prefix!r} in {box.name}: see `keelvm ps -a {box.name}`")


def _signal_number(name: str) -> int:
    try:
        return (
            int(name)
            if name.isdigit()
            else signal.Signals["SIG" + name.upper().removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise click.BadParameter(f"{name!r} is not a signal", param_hint="--signal") from None


def _state(job: JobInfo) -> str:
    if job.outcome is None:
        return "running"
    state = f"{job.outcome.kind.replace('_', ' ')} ({job.outcome.exit_code})"
    return f"{state}, {len(job.pids)} left running" if job.pids else state
