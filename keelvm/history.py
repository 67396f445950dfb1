"""What a sandbox has done, as the host has written it down: a line of JSON for each step."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import structs

from vsock_rpc import JobInfo
from vsock_rpc.internal import RUN_SCRIPT

from .egress import log as egress_log
from .egress.log import EgressRecord
from .home import logfiles
from .home.folders import Folder
from .login import LOGIN_BASH, LOGIN_SHELL

STOPPED, BOOTED, RESTORED = "stopped", "booted", "restored"

_LIMIT = 8 << 20
_MAX_TEXT = 1024
_ASSIGNMENT = re.compile(r"""(?<![^\s;&|('"=])([A-Z_][A-Z0-9_]*)=("[^"]*"?|'[^']*'?|[^\s;&|]+)""")


class HistoryRecord(msgspec.Struct, kw_only=True, frozen=True):
    """A job, a request to the gateway, or an event such as a boot, from `Sandbox.history`."""

    time: float  # Unix time, when it began.
    kind: Literal["job", "request", "event"]
    text: str  # The command, where the request went, or what happened.
    # A job's is as in its result, "interrupted" if the VM ended first, or None while it runs.
    # A request's is "allowed" or "refused".
    outcome: str | None = None
    code: int | None = None  # An exit code, or an HTTP status.
    seconds: float | None = None
    user: str | None = None
    job: str | None = None


def add_event(folder: Folder, text: str) -> None:
    _append(folder, [HistoryRecord(time=time.time(), kind="event", text=text)])


def add_jobs(folder: Folder, jobs: Iterable[JobInfo], secrets: Iterable[str]) -> None:
    """A job is added at its start and again at its end. `secrets` are values to leave out."""
    _append(folder, [_of_job(job, [*secrets]) for job in jobs])


def read(folder: Folder) -> list[HistoryRecord]:
    """Oldest first, with the egress log, and with each job once."""
    found: dict[object, HistoryRecord] = {}
    unfinished = set[object]()

    def interrupt() -> None:
        while unfinished:
            key = unfinished.pop()
            found[key] = structs.replace(found[key], outcome="interrupted")

    for number, line in enumerate(logfiles.read(folder.history_log).splitlines()):
        with suppress(ValueError, RecursionError):  # A crash may have cut a line short.
            record = msgspec.json.decode(line, type=HistoryRecord)
            key = (record.job, record.time) if record.job else number
            if key in found and found[key].code is not None:
                continue  # No later word of a guest's changes an outcome.
            found[key] = structs.replace(record, text=found.get(key, record).text)
            if not record.job and record.text.startswith((STOPPED, BOOTED, RESTORED)):
                interrupt()
            (unfinished.add if record.job and not record.outcome else unfinished.discard)(key)
    if not (folder.is_ready() or folder.paused.exists()):
        interrupt()
    requests = map(_of_request, egress_log.read(folder.egress_log))
    return sorted([*found.values(), *requests], key=lambda record: record.time)


def _append(folder: Folder, records: list[HistoryRecord]) -> None:
    if records:
        logfiles.append(folder.history_log, msgspec.json.Encoder().encode_lines(records), _LIMIT)


def _of_job(job: JobInfo, secrets: list[str]) -> HistoryRecord:
    text = job.command[:_MAX_TEXT].decode(errors="replace")
    text = "keelvm: serve a shell" if text.endswith(RUN_SCRIPT) else text
    text = text.replace(LOGIN_SHELL, "keelvm: open a login shell")
    text = text.replace(" ".join(LOGIN_BASH), "bash -lc")
    for value in secrets:
        text = text.replace(value, "***")
    outcome = job.outcome
    return HistoryRecord(
        time=job.started,
        kind="job",
        text=_ASSIGNMENT.sub(r"\1=***", text),
        outcome=outcome.kind[:32] if outcome else None,
        code=outcome.exit_code if outcome else None,
        seconds=round(outcome.wall_time, 3) if outcome else None,
        user=job.user[:64],
        job=job.id[:64],
    )


def _of_request(record: EgressRecord) -> HistoryRecord:
    text = " ".join(filter(None, (record.method, record.target)))
    return HistoryRecord(
        time=record.time,
        kind="request",
        text=text + (f" ({record.problem})" if record.problem else ""),
        outcome="allowed" if record.allowed else "refused",
        code=record.status,
        seconds=record.seconds,
    )
