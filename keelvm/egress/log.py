"""The log of requests: a line of JSON for each."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ..home import logfiles

_LIMIT = 8 << 20


class EgressRecord(msgspec.Struct, kw_only=True, frozen=True):
    """One request or connection that came to the gateway, from `Sandbox.egress_log`."""

    time: float  # Unix time, when the request came.
    host: str | None  # The name that the guest asked for in TLS.
    method: str | None = None  # None if no request came, as when the guest distrusts our CA.
    path: str | None = None  # Without its query.
    allowed: bool
    status: int | None = None  # None if the guest left before the answer.
    seconds: float = 0.0  # Until the answer's head.
    secrets: list[str] = []  # The names of those that were put in.
    problem: str | None = None


def write(path: Path, record: EgressRecord) -> None:
    logfiles.append(path, msgspec.json.encode(record) + b"\n", _LIMIT)


def read(path: Path) -> list[EgressRecord]:
    records = []
    for line in logfiles.read(path).splitlines():
        # A crash or a full disk may have cut a line short, or damaged it.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            records.append(msgspec.json.decode(line, type=EgressRecord))
    return records
