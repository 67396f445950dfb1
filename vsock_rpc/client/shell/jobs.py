"""Starting the shell's job, or finding the one that has an id."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from ...wire.errors import Conflict, InvalidArgument, NoSuchJob, ProtocolError
from ...wire.jobs import JobInfo, ListJobs, Output, Start
from ...wire.system import Ping
from ..jobs import commands
from ..jobs.commands import JobOptions
from ..jobs.handle import AsyncJob
from ..jobs.output import Chunks
from ..jobs.results import MAX_OUTPUT
from ..transport.link import Link, new_id
from ..transport.retries import Exchange
from .scripts import RUN_SCRIPT, script

_ID = re.compile(r"[A-Za-z0-9_.-]{1,48}")
_MAX_ATTEMPTS = 10_000


class ShellJob:
    """The job in which bash runs, and the `user` that it was started with."""

    def __init__(self, job: AsyncJob, user: str | None) -> None:
        self.job = job
        self.user = user
        self.link = job._link
        self.boot = job._boot

    async def has_ended(self) -> bool:
        try:
            return (await self.job.info()).outcome is not None
        except NoSuchJob:
            return True

    async def run(self, argv: Sequence[str], user: str | None) -> bytes:
        """The stdout of a short job beside it."""
        command = commands.build(argv, {"user": user, "workdir": "/"}, stdin=False)
        call = Start(command, self.link.owner, follow=True, id=new_id())
        job = await commands.start(self.link, call, text=False, max_output=MAX_OUTPUT)
        return bytes((await job.wait()).stdout)

    async def kill(self) -> None:
        with suppress(NoSuchJob):
            await self.job.kill()
        self.job._output.on_end()


def check_id(id: str) -> None:
    if not _ID.fullmatch(id):
        raise InvalidArgument(f"a shell's id is 1 to 48 of A-Z a-z 0-9 _ . -: {id!r}")


async def start_private(link: Link, options: JobOptions) -> ShellJob:
    """Start a shell that ends with this client."""
    shell = await _start(link, new_id(), link.owner, options)
    # No one reads its output as it is written, so the guest must not hold it back for us.
    await link.call(Ping(link.owner, [shell.job.id]), shell.boot)
    return shell


async def start_or_join(link: Link, id: str, options: JobOptions, *, as_it_is: bool) -> ShellJob:
    """Join the shell with this id, or start it. Without `as_it_is`, its options must be these.

    A job's id never runs twice, so the jobs of one shell are numbered. Clients that race for the
    next number get the same job.
    """
    for attempt in range(_MAX_ATTEMPTS):
        jobs, boot = await _jobs_of(link, id)
        running = next((n for n, job in jobs.items() if job.outcome is None), None)
        if running is not None and as_it_is:
            return _joined(link, jobs[running], boot)
        number = max([attempt, *jobs]) + 1 if running is None else running
        try:
            shell = await _start(link, f"shell-{id}:{number}", None, options)
            if running is None or not await shell.has_ended():
                return shell
        except NoSuchJob:
            pass  # That number has been used, and has left the history.
        except Conflict:
            if not as_it_is:
                raise Conflict(f"shell {id!r} is running with other options") from None
    raise Conflict(f"shell {id!r} has been started too often in this boot: use another id")


async def find(link: Link, id: str) -> ShellJob | None:
    """The running shell with this id."""
    jobs, boot = await _jobs_of(link, id)
    return next((_joined(link, job, boot) for job in jobs.values() if job.outcome is None), None)


async def _jobs_of(link: Link, id: str) -> tuple[dict[int, JobInfo], str | None]:
    """A shell's jobs by their numbers, and the boot that they are in."""
    listing = Exchange(link, ListJobs())
    jobs = {
        int(match[1]): job
        for job in (await listing.result()).jobs
        if (match := re.fullmatch(rf"shell-{re.escape(id)}:([0-9]{{1,9}})", job.id))
    }
    return jobs, listing.boot


async def _start(link: Link, id: str, owner: str | None, options: JobOptions) -> ShellJob:
    user = None if options.get("user") is None else str(options["user"])
    # The user is in the command, where a client that joins can read it.
    command = commands.build(f": {shlex.quote(user or '')}; {RUN_SCRIPT}", options, stdin=True)
    command.env |= commands.encode_env(
        {"KEELVM_SCRIPT": script("restart"), "KEELVM_SETUP": script("setup")}
    )
    call = Start(command, owner, id=id, chosen=owner is None)
    return ShellJob(await commands.start(link, call, text=False, max_output=0), user)


def _joined(link: Link, info: JobInfo, boot: str | None) -> ShellJob:
    try:
        _, user = shlex.split(info.command.decode().removesuffix(f"; {RUN_SCRIPT}"))
    except ValueError:
        raise ProtocolError(f"job {info.id!r} is not a shell") from None
    output = Chunks(link, Output(info.id), max_output=0, boot=boot)
    return ShellJob(AsyncJob(link, output, info.pid, text=False), user or None)
