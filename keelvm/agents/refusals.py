"""From the gateway's log to the rules that an agent lacked."""

from collections.abc import Sequence
from contextlib import suppress

from ..config import only, rules
from ..egress import recording
from ..egress.log import EgressRecord

_MOST = 20


def missing(records: Sequence[EgressRecord]) -> list[str]:
    """The rules that refused requests lack: a name or, if it has a rule, a route or `private`."""
    found = recording.missing_rules(records)
    for record in filter(recording.is_refusal, records):
        if not (record.upstream and (name := rules.as_name(record.host))):
            continue
        if ",private" in (record.problem or ""):
            found.append(f"{name},private")
        elif record.status == 403 and record.method and record.path:
            with suppress(ValueError):
                asked = only.read_request(record.method.encode(), record.path.encode(), [])
                found.append(f"{name},only={asked.as_only()}")
    return list(dict.fromkeys(found))[:_MOST]
