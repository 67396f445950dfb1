"""The log of requests and connections: a line of JSON for each."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from ..config import rules
from ..home import logfiles

_LIMIT = 8 << 20
_FIRST_READ = 32 << 10


class EgressRecord(msgspec.Struct, kw_only=True, frozen=True):
    """One request or connection that came to the gateway, from `Sandbox.egress_log`."""

    time: float  # Unix time, when the request came.
    host: str | None  # The name that the guest asked for.
    port: int | None = 443  # None if the guest only asked for the name's address.
    method: str | None = None  # None if no request came, as when the guest distrusts our CA.
    path: str | None = None  # Without its query.
    allowed: bool
    # How the gateway goes on by the rule for this name and port, or None if there is no such rule.
    # It passes "tls" and "tcp" on unopened.
    upstream: Literal["https", "http", "tls", "tcp"] | None = None
    status: int | None = None  # None if the guest got no answer in HTTP.
    seconds: float = 0.0  # Until the answer's head or, if it is passed on, the connection.
    secrets: list[str] = []  # The names of those that were put in.
    problem: str | None = None
    note: str | None = None  # What the gateway did to keep a secret from the guest.

    @property
    def target(self) -> str:
        """The name, any unusual port and the path, as a listing shows them."""
        port = "" if self.port in (None, rules.HTTPS_PORT) else f":{self.port}"
        return f"{self.host or ''}{port}{self.path or ''}"


def write(path: Path, record: EgressRecord) -> None:
    logfiles.append(path, msgspec.json.encode(record) + b"\n", _LIMIT)


def write_refusal(path: Path, name: str | None, port: int | None) -> None:
    """Log what no rule allows. `name` is a guest's text, and is left out unless it is a name."""
    host = rules.as_name(name)
    problem = "no rule allows it" if host else "the gateway goes by names, and it gave none"
    now = round(time.time(), 3)
    write(path, EgressRecord(time=now, host=host, port=port, allowed=False, problem=problem))


def read(path: Path) -> list[EgressRecord]:
    return parse(logfiles.read(path))


def read_since(path: Path, since: float) -> list[EgressRecord]:
    """The records from that Unix time on. Only the log's end is read."""
    size = _FIRST_READ
    while True:
        records = parse(lines := logfiles.read_end(path, size))
        # Lines are in the order of their answers, and not of their requests.
        if len(lines) < size or (records and records[0].time + records[0].seconds < since):
            return [record for record in records if record.time >= since]
        size *= 8


def parse(lines: bytes) -> list[EgressRecord]:
    records = []
    for line in lines.splitlines():
        # A crash or a full disk may have cut a line short, or damaged it.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            records.append(msgspec.json.decode(line, type=EgressRecord))
    return records
