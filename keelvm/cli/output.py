"""Writing to our own standard streams."""

import json
import logging
import os
import select
import signal
import sys
import time
from collections.abc import Sequence

import msgspec

from vsock_rpc.internal import printable, printable_lines


class LogFormatter(logging.Formatter):
    """Formats log records as `say` does its messages."""

    def format(self, record: logging.LogRecord) -> str:
        return f"keelvm: {printable_lines(super().format(record))}"


def write(fd: int, data: bytes) -> None:
    """Unbuffered. If the reader has gone, end as quietly as SIGPIPE would have."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([], [fd], [])
        except BrokenPipeError:
            sys.exit(128 + signal.SIGPIPE)


def say(message: str) -> None:
    write(2, f"keelvm: {printable_lines(message)}\n".encode())


def show(line: str) -> None:
    write(1, f"{printable_lines(line)}\n".encode())


def show_json(value: object) -> None:
    plain = msgspec.to_builtins(value, builtin_types=[bytes])
    show(json.dumps(plain, indent=2, default=os.fsdecode))


def moment(unix_time: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(min(max(0, unix_time), 1 << 33)))


def age(unix_time: float) -> str:
    """How long ago that was, in its largest unit."""
    seconds, units = max(0, int(time.time() - unix_time)), {"d": 86400, "h": 3600, "m": 60}
    return next(
        (f"{seconds // n}{unit}" for unit, n in units.items() if seconds >= n), f"{seconds}s"
    )


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
