"""What a job gives back."""

import re
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from ...wire.errors import GuestError, LimitExceeded
from ...wire.harnesses import ServiceInfo
from ...wire.jobs import OutcomeKind
from ...wire.text import printable_lines


class _Default(int):
    """A `max_output` that the caller has not chosen, and so does not expect to cut anything."""


MAX_OUTPUT: int = _Default(16 << 20)
_REPR_OUTPUT = 200

StreamName = Literal["stdout", "stderr"]

# A job's output: bytes, or str with `text=True`. The default lets a bare `Result` mean either.
if TYPE_CHECKING:
    import typing_extensions

    Data_co = typing_extensions.TypeVar("Data_co", bound=bytes | str, covariant=True, default=Any)
else:
    Data_co = TypeVar("Data_co", covariant=True)


class Chunk(NamedTuple):
    """A piece of a job's output, as it arrived."""

    stream: StreamName  # A terminal's output is all "stdout".
    data: bytes
    missed: int = 0  # Bytes that were dropped just before this chunk.


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Generic[Data_co]):
    """How a job ended, and its output.

    `stdout` and `stderr` are bytes, or str with `text=True`: annotate `Result[bytes]`,
    `Result[str]`, or `Result` for either. Times are in seconds, and memory in bytes.
    """

    exit_code: int  # As a shell shows it: 128+n for a signal, and 124 for a timeout.
    outcome: OutcomeKind
    stdout: Data_co
    stderr: Data_co
    signal: int | None
    truncated: int  # Bytes left out of the middle of stdout and stderr, to fit `max_output`.
    missed: int  # Bytes that the guest had dropped before they were read.
    wall_time: float
    cpu_time: float
    peak_memory: int
    oom_kills: int
    job: str  # Its id.

    def __repr__(self) -> str:
        shown = (f"{field.name}={_abridged(getattr(self, field.name))}" for field in fields(self))
        return f"{type(self).__name__}({', '.join(shown)})"


def _abridged(value: object) -> str:
    if not isinstance(value, bytes | str) or len(value) <= _REPR_OUTPUT:
        return repr(value)
    half = _REPR_OUTPUT // 2
    return f"{value[:half]!r}...({len(value) - 2 * half:,} more)...{value[-half:]!r}"


class CommandFailed(GuestError):
    """`check=True` was given, and the exit code is not 0. `result` has the rest."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result, tail = self.result, self.result.stderr[-500:]
        tail = (tail if isinstance(tail, str) else tail.decode(errors="replace")).strip()
        summary = f"job {result.job} {result.outcome.replace('_', ' ')}, code {result.exit_code}"
        advice = f"\n{hint}" if (hint := seal_hint(tail)) else ""
        return printable_lines(f"{summary}: {tail}{advice}" if tail else summary)


def seal_hint(output: str) -> str | None:
    """What to do about a command whose words show that it was refused a mount namespace."""
    if re.search(r"max_\*_namespaces exceeded|unshare.{0,40}No space left", output):
        return "under the seal no program can mount, as bubblewrap does: start with --privileged"
    return None


class OutputTooLong(LimitExceeded):
    """A stream was over 16 MiB, and no `max_output` was given. `result` has its head and tail."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return printable_lines(
            f"job {self.result.job} has ended with code {self.result.exit_code}, and wrote over "
            f"{MAX_OUTPUT >> 20} MiB. Pass max_output=None to keep it all, a size to keep its "
            "start and end, or 0 if you read it as it comes"
        )


class ServiceFailed(GuestError):
    """A harness's command keeps failing, as `service` describes. The guest itself is fine."""

    def __init__(self, service: ServiceInfo) -> None:
        super().__init__(service)
        self.service = service

    def __str__(self) -> str:
        summary = f"harness {self.service.name!r} has failed: {self.service.problem}"
        lines = self.service.last_output.decode(errors="replace").splitlines()[-15:]
        whole = "\n  ".join([f"{summary}. Its last output:", *lines]) if lines else summary
        return printable_lines(whole)


class Capture:
    """One stream's output. Past the limit, its head and its tail."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        if self._limit is None:
            self._head += data
            return
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._head) + len(self._tail) - self._limit) > 0:
            del self._tail[:excess]
            self.dropped += excess

    @property
    def is_cut_unasked(self) -> bool:
        return bool(self.dropped) and isinstance(self._limit, _Default)

    def value(self, *, text: bool) -> bytes | str:
        data = b"".join((self._head, self._tail))
        return data.decode(errors="replace") if text else data
