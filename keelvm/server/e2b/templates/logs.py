"""A build's log: one entry in JSON on each line of a file."""

import time
from itertools import islice
from pathlib import Path

import msgspec

from ..views import as_datetime

MAX_SIZE = 16 << 20
MAX_LINE = 4096


def write(path: Path, message: str, level: str = "info") -> None:
    entry = {"timestamp": as_datetime(time.time()), "message": message[:MAX_LINE], "level": level}
    with open(path, "ab") as file:
        if file.tell() < MAX_SIZE or level == "error":
            file.write(msgspec.json.encode(entry) + b"\n")


def read(path: Path, offset: int, limit: int) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with open(path, "rb") as file:
        lines = islice(file, offset, offset + limit)
        return [msgspec.json.decode(line) for line in lines if line.endswith(b"\n")]
