"""All jobs: those still open, and a bounded history of the rest."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

import trio

from vsock_rpc.wire.errors import GuestError, LimitExceeded, NoSuchJob
from vsock_rpc.wire.jobs import Command, Start

from ..rpc.activity import Activity
from ..rpc.ledger import InFlight, Ledger, check_same_arguments, fingerprint_of
from ..tasks import Tasks
from . import launch
from .batching import Batching
from .children import Children
from .groups import Group
from .job import KILL_GRACE, Job
from .journal import Journal
from .output import Log, Pool

MAX_OPEN_JOBS = 1024
# Of each kind, so that a burst of short runs cannot push out a detached job's result.
HISTORY = 256
MAX_CHOSEN_IDS = 1_000_000


class _IdSet:
    """Ids by their 64-bit hashes, packed: a `set` of them would take ten times the memory."""

    def __init__(self) -> None:
        self.count = 0
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, name: str) -> None:
        self._buckets[hash(name) % 251] += hash(name).to_bytes(8, signed=True)
        self.count += 1

    def __contains__(self, name: str) -> bool:
        return hash(name).to_bytes(8, signed=True) in self._buckets.get(hash(name) % 251, b"")


class JobTable:
    def __init__(
        self,
        tasks: Tasks,
        ledger: Ledger,
        children: Children,
        activity: Activity,
        new_group: Callable[[Command], Group],
        base_env: launch.Env,
        journal: Journal,
    ) -> None:
        self.journal = journal
        # Jobs' environment, by the source of each part. Later parts override earlier ones.
        self.env = {"base": base_env, "ca": {}, "egress": {}, "configured": {}}
        self._tasks = tasks
        self._ledger = ledger
        self.children = children
        self._activity = activity
        self._new_group = new_group
        self._pool = Pool()
        self.batching = Batching()
        self._starting = InFlight()
        self._jobs: dict[str, Job] = {}  # In the order of their starts.
        self._running: set[Job] = set()
        self._open: set[Job] = set()  # Running, or holding output for an owner.
        self._history: dict[bool, list[Job]] = {False: [], True: []}  # By whether it is detached.
        self._chosen_ids = _IdSet()
        self._closed = False
        self.before_start: list[Callable[[], Awaitable[None]]] = []

    def all(self) -> list[Job]:
        return list(self._jobs.values())

    async def get(self, name: str) -> Job:
        await self._starting.wait(name)
        if job := self._jobs.get(name):
            return job
        raise NoSuchJob(f"no job {name!r}")

    async def start(self, call: Start, *, keeps_awake: bool = True) -> Job:
        """Start the job, or find it if this is a retry.

        Without `keeps_awake`, the guest can count as idle while the job runs.
        An id that is `chosen` never runs again in this boot.
        """
        call.command.env = dict(sorted(call.command.env.items()))  # For the fingerprint.
        fingerprint = fingerprint_of((call.command, call.owner is None))
        await self._starting.wait(call.id)
        if job := self._jobs.get(call.id):
            check_same_arguments(job.fingerprint, fingerprint, f"job {call.id!r} was started")
            job.owner = job.owner and call.owner  # One that was detached since stays so.
            return job
        self._check_can_start(call, fingerprint)
        with self._starting.track(call.id):
            for prepare in self.before_start:
                await prepare()
            log, group = Log(self._pool, held=call.owner is not None), self._new_group(call.command)
            job = Job(call, fingerprint, log, group, self.children, self.journal, self.batching)
            env = {name: value for part in self.env.values() for name, value in part.items()}
            await job.start(call, env)
        self._ledger.record(job.id, fingerprint)
        if call.chosen:
            self._chosen_ids.add(job.id)
        self._jobs[job.id] = job
        self._running.add(job)
        self._open.add(job)
        if keeps_awake:
            self._activity.busy.add(job)
        self._tasks.start(self._run, job)
        return job

    def release(self, owner: str | None, names: Iterable[str]) -> None:
        """Stop holding these jobs' output for their owner, who is done with them."""
        for name in names:
            job = self._jobs.get(name)
            if job and job.owner == owner:
                job.log.release()
                self._retire(job)

    def detach(self, job: Job) -> None:
        if job.log.held or job.outcome is None:
            job.owner = None
            self.release(None, [job.id])

    async def detach_all(self) -> None:
        await self._starting.wait(*self._starting)
        for job in list(self._open):
            self.detach(job)

    async def kill_owned(self, owner: str) -> None:
        """Kill the owner's unfinished jobs. What a finished one left running stays."""
        await self._starting.wait(*self._starting)
        jobs = [job for job in self._open if job.owner == owner]
        self.release(owner, [job.id for job in jobs])
        await _kill([job for job in jobs if job.outcome is None], KILL_GRACE)

    async def close(self, grace: float) -> None:
        self._closed = True
        await self._starting.wait(*self._starting)
        await _kill(list(self._running), grace)

    def _check_can_start(self, call: Start, fingerprint: int) -> None:
        if self._closed:
            raise GuestError("the guest is shutting down")
        launch.check(call.command)
        if self._ledger.find(call.id, fingerprint, call.age) or call.id in self._chosen_ids:
            raise NoSuchJob(f"job {call.id!r} has run, and has since left the history")
        if call.chosen and self._chosen_ids.count >= MAX_CHOSEN_IDS:
            raise LimitExceeded(f"{MAX_CHOSEN_IDS} jobs have had an id of your choice in this boot")
        if len(self._open) + len(self._starting) >= MAX_OPEN_JOBS:
            raise LimitExceeded(f"{MAX_OPEN_JOBS} jobs are running or have not been waited for")

    async def _run(self, job: Job) -> None:
        try:
            await job.run()
        finally:
            self._activity.end(job)
            self._running.remove(job)
            self._retire(job)

    def _retire(self, job: Job) -> None:
        """Move the job to the history, if it has ended and no owner holds its output."""
        if job in self._running or job.log.held or job not in self._open:
            return
        self._open.remove(job)
        job.log.retire(was_read=job.owner is not None)
        history = self._history[job.owner is None]
        history.append(job)
        if len(history) > HISTORY:
            self._jobs.pop(history.pop(0).id).log.clear()


async def _kill(jobs: list[Job], grace: float) -> None:
    async with trio.open_nursery() as nursery:
        for job in jobs:
            nursery.start_soon(job.kill, grace)
