"""`AsyncRepo`: a sandbox's `repo`."""

import json
import logging
import posixpath
import re
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Annotated

import msgspec

from vsock_rpc import AsyncGuest, Result
from vsock_rpc.internal import in_thread, printable, printable_lines, uninterrupted

from ..config.kinds import File
from ..errors import RepoError
from ..hosts.base import Handle
from ..tasks import threaded
from . import outgoing
from .git import Repository
from .incoming import Received, Work, branch_problem
from .outgoing import Clone

log = logging.getLogger("keelvm")

LABEL = "keelvm.repo"

_ID = "[0-9a-f]{40}|[0-9a-f]{64}"
_CHECK_OUT = (
    'for path; do git -C "$path" read-tree -u --reset HEAD || exit; done; : > .git/keelvm-put'
)
_PACK = ["git", "pack-objects", "--revs", "--thin", "--stdout", "--delta-base-offset", "--quiet"]

Commit = Annotated[str, msgspec.Meta(pattern=rf"^(?:{_ID})\Z")]


class Placed(msgspec.Struct):
    """The clone that was put last. As a label, copies inherit it and no guest can change it."""

    path: str
    user: str | None
    source: str
    head: Commit | None
    base: Commit | None


class AsyncRepo:
    """A private clone of one of your git repositories in the guest, as `box.repo`.

    Its calls raise `RepoError`. None changes your working tree, index or settings, runs a hook, or
    moves a ref that exists.
    """

    def __init__(self, guest: AsyncGuest, handle: Handle) -> None:
        self._guest, self._handle = guest, handle
        self._source: File = "."

    async def put(
        self,
        source: File = ".",
        destination: str | None = None,
        *,
        include: Sequence[str] = (),
        user: str | None = None,
    ) -> str:
        """Clone the repository that holds the folder `source`, and return that folder's new path.

        It gets the history of HEAD and, as one more commit, your changes to tracked files. Other
        files stay behind unless `include` has their paths or patterns, and a warning counts them.
        `destination` must be new or empty. By default it is in the home of `user`.
        """
        repository = await in_thread(partial(Repository, source))
        async with threaded(outgoing.clone(repository, include)) as clone:
            for note in clone.notes:
                log.warning("%s", note)
            path = await send(self, clone, destination, user)
        _checked(await self._guest.run(["sync"]))
        return path

    async def diff(self, *, repo: File | None = None) -> str:
        """The work since the last `put`, committed or not, as `fetch` would bring it.

        Control characters are shown as escapes. `repo` is your repository: by default the one that
        this object has put, or else the current one.
        """
        async with self._work(await self._repository(repo)) as (received, work):
            _warn_of(work)
            return await in_thread(received.diff) if received else ""

    async def fetch(self, branch: str, *, repo: File | None = None) -> Work:
        """Make a new branch of the work, with what is not committed as its last commit.

        If nothing has changed, it makes none, and the result's `commit` is None. The result also
        has the counts `files`, `added` and `removed`, and what was `left_behind`.
        """
        repository = await self._repository(repo)
        if problem := await in_thread(partial(branch_problem, repository, branch)):
            raise RepoError(problem)
        async with self._work(repository) as (received, work):
            _warn_of(work)
            if received:
                await in_thread(partial(received.make_branch, repository, branch))
            return work

    async def _repository(self, given: File | None) -> Repository:
        return await in_thread(partial(Repository, self._source if given is None else given))

    async def _placed(self) -> Placed:
        info = await self._handle.describe()
        if not (info and LABEL in info.labels):
            raise RepoError(f"no repository has been put into sandbox {self._handle.name!r}")
        try:
            return msgspec.convert(json.loads(info.labels[LABEL]), Placed)
        except ValueError as error:
            raise RepoError(f"the label {LABEL} is damaged: {error}") from None

    @asynccontextmanager
    async def _work(self, repository: Repository) -> AsyncIterator[tuple[Received | None, Work]]:
        placed = await self._placed()
        known = placed.head and await in_thread(partial(repository.commit, placed.head))
        if not known and str(repository.top) != placed.source:
            raise RepoError(f"this sandbox's clone is of {placed.source}, not of {repository.top}")
        script = Path(__file__).with_name("gather.sh").read_text()
        command = ["sh", "-c", script, "keelvm: commit the work", placed.base or ""]
        try:
            done = await self._guest.run(
                command, workdir=placed.path, user=placed.user, max_output=1 << 17
            )
        except FileNotFoundError as error:
            raise RepoError(f"the sandbox no longer has {printable(str(error.filename))}") from None
        tip, *left = _checked(done).decode(errors="replace").removesuffix("\n").split("\n")
        left = [printable(name[:300]) for name in left[:20]]
        if tip == (placed.base or ""):
            yield None, Work(left_behind=left)
            return
        if not re.fullmatch(_ID, tip):
            raise RepoError("the sandbox's clone has no commit any more")
        async with (
            threaded(repository.on_scratch()) as (view, scratch),
            threaded(open(scratch / "pack", "w+b")) as pack,  # noqa: ASYNC230
        ):
            await self._download(placed, [tip, placed.base, known and f"^{known}"], pack)
            received = await in_thread(partial(Received, view, pack, tip, placed.base, known))
            yield received, await in_thread(partial(received.describe, left))

    async def _download(self, placed: Placed, wanted: list[str | None], into: IO[bytes]) -> None:
        # The pack is stored three times on its way in.
        room = shutil.disk_usage(into.name).free // 4
        job = await self._guest.spawn(
            _PACK, stdin=True, workdir=placed.path, user=placed.user, max_output=4096
        )
        await job.stdin.write("".join(f"{name}\n" for name in wanted if name))
        await job.stdin.close()
        async for chunk in job.chunks():
            if chunk.stream == "stdout" and into.write(chunk.data) and into.tell() > room:
                await job.kill(0)
                raise RepoError("the sandbox's commits take more room than this machine has free")
        _checked(await job.wait())


async def send(repo: AsyncRepo, clone: Clone, destination: str | None, user: str | None) -> str:
    """The second half of `put`, for a caller that makes the clone while the VM starts."""
    guest = repo._guest
    wanted = f"~/{clone.source.top.name or 'repo'}" if destination is None else destination
    try:
        await guest.files.mkdir(wanted, exist_ok=False, user=user)
    except FileExistsError:
        if [entry async for entry in guest.files.list(wanted, user=user)]:
            raise RepoError(f"{wanted} in the sandbox is not empty: give another folder") from None
    path = (await guest.files.stat(wanted, user=user)).path
    try:
        await guest.files.upload(clone.folder, path, sync=False, user=user)
        command = ["sh", "-c", _CHECK_OUT, "keelvm: check out the clone"]
        command += [*["."] * bool(clone.base), *clone.submodules]
        _checked(await guest.run(command, workdir=path, user=user, max_output=4096))
        if clone.source.prefix:  # It may hold nothing that git tracks.
            await guest.files.mkdir(posixpath.join(path, clone.source.prefix), user=user)
        placed = Placed(path, user, str(clone.source.top), clone.head, clone.base)
        await repo._handle.update({"labels": {LABEL: json.dumps(msgspec.to_builtins(placed))}})
    except BaseException:
        with suppress(Exception):  # So that a second try finds the folder free.
            await uninterrupted(partial(guest.files.remove, path, recursive=True, user=user))
        raise
    repo._source = clone.source.top
    return posixpath.join(path, clone.source.prefix).rstrip("/")


def work_of(
    repo: AsyncRepo, repository: Repository
) -> AbstractAsyncContextManager[tuple[Received | None, Work]]:
    """The first half of `fetch`, for a caller that names the branch once it has seen the work."""
    return repo._work(repository)


def _checked(done: Result[bytes]) -> bytes:
    if done.exit_code == 127:
        raise RepoError("the sandbox's image has no git: install it there, or use another image")
    if done.exit_code:
        said = printable_lines(done.stderr[-2000:].decode(errors="replace").strip())
        raise RepoError(f"git failed in the sandbox: {said}")
    return done.stdout


def _warn_of(work: Work) -> None:
    if work.left_behind:
        log.warning("no branch can carry this, so it stays: %s", ", ".join(work.left_behind))
