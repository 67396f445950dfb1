"""Whether a task begins a run or goes back to one, and the records that follow from that."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from msgspec import structs

from vsock_rpc.internal import run_blocking

from ..errors import RepoError, SandboxError
from ..repo.git import Repository
from ..repo.incoming import branch_problem
from ..sandbox import AsyncSandbox
from . import records
from .records import LABEL, Record
from .spec import Agent
from .task import Task

log = logging.getLogger("keelvm")


class Plan:
    """Making it changes nothing. `stack` holds the run's names for this process.

    `members` has a record for each attempt, which for a lone one is `record` itself. `sandboxes`
    has those of them that exist. `stale` is an earlier run of this name that is of no more use.
    """

    def __init__(self, task: Task, agent: Agent, stack: ExitStack, *, has_terminal: bool) -> None:
        self._task, self._agent = task, agent
        name = task.name or f"{agent.name}-{os.urandom(3).hex()}"
        stack.enter_context(records.held(name))
        every = run_blocking(lambda: AsyncSandbox.list(host=task.host)) if task.name else []
        earlier = records.load(name)
        if earlier and earlier.host != task.host_name:
            raise SandboxError(f"{name} is a run on {earlier.host or 'this machine'}")
        self.sandboxes = {i.name: i for i in every if earlier and i.labels.get(LABEL) == earlier.id}
        self.is_new = not (earlier and self._has_something_left(earlier))
        self.stale = earlier if self.is_new else None
        if earlier and not self.is_new:
            self.record, self.repository = earlier, self._repository_again(earlier)
        else:
            self.repository = Repository("." if task.repo is None else task.repo)
            taken = {info.name for info in every} - self.sandboxes.keys()
            self.record = self._new(name, taken, has_terminal=has_terminal)
        self.members = [] if self.record.attempts else [self.record]
        for own in self.record.attempts:
            stack.enter_context(records.held(own))
            stored = None if self.is_new else records.load(own)
            self.members.append(stored or structs.replace(self.record, name=own, attempts=[]))
        for member in self.members:
            self._apply_flags(member, name)

    def variables(self) -> Mapping[str, str]:
        """The agent's variables. Those that an earlier command named are read from ours now."""
        names = [name for name in self.record.variables if name not in self._task.env]
        if lost := [name for name in names if name not in os.environ]:
            raise SandboxError(f"{self.record.name} was given {lost[0]}: give it again, with -e")
        return {**{name: os.environ[name] for name in names}, **self._task.env}

    def _has_something_left(self, record: Record) -> bool:
        if record.stage == "preparing":
            return False
        if self.sandboxes.keys() & {*(record.attempts or [record.name])}:
            return True
        members = filter(None, map(records.load, record.attempts or [record.name]))
        if not (record.snapshot and any(member.stage == "waiting" for member in members)):
            return False
        snapshots = run_blocking(lambda: AsyncSandbox.list_snapshots(host=self._task.host))
        return any(info.name == record.snapshot for info in snapshots)

    def _new(self, name: str, taken: set[str], *, has_terminal: bool) -> Record:
        task, count, identity = self._task, self._task.attempts or 1, os.urandom(4).hex()
        if not task.prompt and (count > 1 or not has_terminal):
            why = "several attempts need one" if count > 1 else "there is no terminal to talk on"
            raise SandboxError(f"give {self._agent.name} a prompt: {why}")
        attempts = [f"{name}-{n}" for n in range(1, count + 1)] if count > 1 else []
        if clash := sorted(taken & {*(attempts or [name])}):
            raise SandboxError(f"there is a sandbox named {clash[0]!r} already")
        return Record(
            id=identity,
            name=name,
            agent=self._agent.name,
            repository=str(self.repository.top),
            host=task.host_name,
            branch="",
            keep=bool(task.name),
            prompt=task.prompt,
            variables=list(task.env),
            secrets=list(task.options.get("secrets") or ()),
            attempts=attempts,
            snapshot=f"{name[:50]}-{identity}" if attempts else None,
        )

    def _repository_again(self, record: Record) -> Repository:
        task, name, count = self._task, record.name, len(record.attempts) or 1
        if record.agent != self._agent.name:
            raise SandboxError(f"{name} is a run of {record.agent}, not of {self._agent.name}")
        if task.attempts not in (None, count):
            raise SandboxError(f"{name} has begun, with {count} attempt{'s' * (count > 1)}")
        here = None
        with suppress(RepoError):
            here = Repository(".") if task.repo is None else None
        if here and str(here.top) != record.repository:
            raise SandboxError(f"{name} works on {record.repository}: go there, or give -C")
        if task.setup or task.include:
            log.warning("%s keeps its clone and its set-up as they are", name)
        return Repository(record.repository if task.repo is None else task.repo)

    def _apply_flags(self, member: Record, run: str) -> None:
        task, ending = self._task, member.name.removeprefix(run)
        member.arguments = list(task.arguments) or member.arguments
        member.check = task.check or member.check
        wanted = f"{task.branch or f'keelvm/{run}'}{ending}"
        if (task.branch or self.is_new) and wanted != member.branch:
            member.branch, problem = wanted, branch_problem(self.repository, wanted)
            if problem and (task.branch or "cannot be" in problem):  # Ours just gets a number.
                raise RepoError(problem)
