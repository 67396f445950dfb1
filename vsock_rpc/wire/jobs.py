"""Messages about jobs."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from .base import Call, Change, Count, Id, Message, Offset, Seconds

MAX_RECORDED = 500  # In one reply.
MAX_TITLE = 1024

Cells = Annotated[int, Meta(ge=0, le=0xFFFF)]

# Decoded as any string, so that a value from a newer guest is no protocol error.
if TYPE_CHECKING:
    OutcomeKind = Literal["exited", "signalled", "timed_out", "out_of_memory"]
else:
    OutcomeKind = str

EXITED: OutcomeKind = "exited"
SIGNALLED: OutcomeKind = "signalled"
TIMED_OUT: OutcomeKind = "timed_out"
OUT_OF_MEMORY: OutcomeKind = "out_of_memory"


class Command(Message):
    """Exactly one of `argv` and `shell` is given."""

    argv: list[bytes] = []
    shell: bytes | None = None
    env: dict[bytes, bytes] = {}
    workdir: bytes | None = None
    user: str | None = None
    stdin: bool = False
    tty: tuple[Cells, Cells] | None = None  # Rows, columns.
    timeout: Seconds | None = None
    max_memory: Annotated[int, Meta(ge=1 << 20)] | None = None
    max_pids: Annotated[int, Meta(ge=1, le=1 << 22)] | None = None
    max_cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None


class Outcome(Message):
    """How a job's command ended, and what the job used. Times are seconds, and memory bytes."""

    kind: OutcomeKind
    exit_code: int  # As a shell shows it: 128+n for a signal, and 124 for a timeout.
    wall_time: float
    signal: int | None = None
    cpu_time: float = 0.0
    peak_memory: int = 0
    oom_kills: int = 0


class JobInfo(Message):
    """A job as the guest sees it. `outcome` is None while its command runs."""

    id: str
    pid: int
    command: bytes  # For display: the first 1,024 bytes.
    user: str
    started: float  # Unix time.
    detached: bool = False
    tty: bool = False
    stdin: bool = False
    output: int = 0  # Bytes written so far.
    pids: list[int] = []  # What is still running, also after the command has ended.
    outcome: Outcome | None = None
    service: str | None = None  # The harness whose command this is.


class JobList(Message):
    jobs: list[JobInfo]


class Progress(Message):
    """An event: the pid once a job runs, or the offset at which output goes on after a gap."""

    pid: int | None = None
    offset: Count | None = None


class Finished(Message):
    outcome: Outcome | None = None  # None when the job still runs and was not followed.


class Start(Change, tag="start"):
    command: Command
    owner: Id | None = None  # Without one, the job is detached.
    follow: bool = False
    release: list[Id] = []
    chosen: bool = False  # The id is not random, so it may come again at any time.

    reply_type = Progress  # With `follow` that is an event, and the rest is as for `Output`.

    @property
    def waits(self) -> bool:
        return self.follow

    @property
    def streams(self) -> bool:
        return self.follow


class Output(Call, tag="output"):
    job: Id
    offset: Count = 0
    owner: Id | None = None
    follow: bool = True

    reply_type = Finished
    streams = True

    @property
    def waits(self) -> bool:
        return self.follow


class Stdin(Call, tag="stdin"):
    job: Id
    writer: Id
    offset: Count = 0
    close: bool = False

    reply_type = Offset
    streams = True
    waits = True


class Signal(Change, tag="signal"):
    job: Id
    signal: Annotated[int, Meta(ge=1, le=64)]


class Kill(Call, tag="kill"):
    job: Id
    grace: Seconds = 2.0

    reply_type = Finished


class Resize(Call, tag="resize"):
    job: Id
    rows: Cells
    columns: Cells


class Detach(Call, tag="detach"):
    job: Id


class GetJob(Call, tag="job"):
    job: Id

    reply_type = JobInfo


class ListJobs(Call, tag="jobs"):
    reply_type = JobList


class Recorded(Message):
    jobs: Annotated[list[JobInfo], Meta(max_length=MAX_RECORDED)]  # Each start, and each end.
    offset: Count  # Of the first. One above that which was asked for means that some were dropped.


class GetRecords(Call, tag="records"):
    """The guest keeps each until a later call's `offset` is past it."""

    offset: Count = 0
    wait: bool = False

    reply_type = Recorded

    @property
    def waits(self) -> bool:
        return self.wait


class Record(Call, tag="record"):
    """Adds a command that runs inside another job, as those of a shell do."""

    job: Id
    id: Id
    command: bytes
    started: float
    outcome: Outcome | None = None
