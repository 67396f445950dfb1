"""Saying why a command may have failed, when the sandbox was refused a connection meanwhile."""

import time
from collections.abc import Callable
from contextlib import suppress

from ..blocking import Sandbox
from ..egress import recording
from ..egress.log import EgressRecord
from ..errors import SandboxError
from .output import say

_MAX_NAMED = 5


def explained(box: Sandbox, run: Callable[[], int], *, is_kept: bool) -> int:
    """Return the exit code of `run`. `is_kept` says that the sandbox outlives the command."""
    began = round(time.time(), 3)  # As the log has it.
    if code := run():
        records = []
        with suppress(SandboxError, OSError):  # The command's own exit code matters more.
            records = [record for record in box.egress_log() if record.time >= began]
        if missing := recording.missing_rules(records):
            say(_hint(missing, box.name if is_kept else None))
        # Such as a private address under a wildcard, or an address in place of a name.
        for problem in _other_problems(records):
            say(f"the gateway refused a connection: {problem}")
    return code


def _hint(missing: list[str], sandbox: str | None) -> str:
    named, more = missing[:_MAX_NAMED], len(missing) - _MAX_NAMED
    what = ", ".join(named) + (f" and {more} more" if more > 0 else "")
    fix = " ".join(f"--allow {rule}" for rule in named)
    if sandbox:
        fix = f"keelvm egress allow {sandbox} {' '.join(named)} (or add {fix} to its flags)"
    return f"no rule lets the sandbox reach {what}. To allow that: {fix}"


def _other_problems(records: list[EgressRecord]) -> list[str]:
    refused = (r for r in filter(recording.is_refusal, records) if r.upstream or not r.host)
    return list(dict.fromkeys(str(record.problem) for record in refused))[:_MAX_NAMED]
