"""Taking a guest's commits. They wait outside the repository until git has checked them."""

from pathlib import Path
from typing import IO

from msgspec import Struct

from vsock_rpc.internal import printable

from ..errors import RepoError
from .git import Repository

MAX_DIFF = 128 << 20


class Work(Struct, frozen=True, kw_only=True):
    """What has changed in a guest's clone since it was put there."""

    commit: str | None = None  # None if nothing has.
    files: int = 0
    added: int = 0  # Lines.
    removed: int = 0
    left_behind: list[str] = []  # What else is in the clone, which no branch can carry.


class Received:
    """A pack whose objects git has checked, in the scratch `view` of a repository."""

    def __init__(
        self, view: Repository, pack: IO[bytes], tip: str, base: str | None, known: str | None
    ) -> None:
        """`known` is a commit of the repository's own, on which the pack may rest."""
        self._view, self._pack, self.tip = view, pack, tip
        try:
            self._index(view)
            if view.commit(tip) != tip:
                raise RepoError(f"{tip} is no commit")
            ends = [*filter(None, (tip, base, known and f"^{known}"))]
            view.git("rev-list", "--objects", "--quiet", *ends)
            view.git("ls-tree", "-r", "-t", "--name-only", tip)  # For its limit.
        except RepoError as error:
            raise RepoError(f"the sandbox's commits are refused: {error}") from None
        self._base = base or view.text("mktree")

    def describe(self, left_behind: list[str]) -> Work:
        lines = self._compare("--numstat").splitlines()
        counts = [[int(n) if n.isdigit() else 0 for n in line.split(b"\t")[:2]] for line in lines]
        raw = self._compare("--raw").decode(errors="replace").split("\n")
        nested = [line.rpartition("\t")[2] for line in raw if line[8:14] == "160000"]
        return Work(
            commit=self.tip,
            files=len(counts),
            added=sum(added for added, _ in counts),
            removed=sum(removed for _, removed in counts),
            left_behind=[*dict.fromkeys([*left_behind, *map(printable, nested)])],
        )

    def diff(self) -> str:
        lines = self._compare("--patch").decode(errors="backslashreplace").split("\n")
        return "\n".join(line if line.isprintable() else printable(line, "\t") for line in lines)

    def is_same_as(self, commit: str) -> bool:
        """In its files and its parents. The commit of what is uncommitted is new each time."""
        ours, theirs = (
            self._view.git("rev-parse", f"{one}^{{tree}}", f"{one}^@") for one in (self.tip, commit)
        )
        return ours == theirs

    def make_branch(self, repository: Repository, branch: str) -> None:
        self._index(repository)
        # With no old value, git refuses if the branch has come to exist meanwhile.
        new = ("--no-deref", "-m", "keelvm: fetch", f"refs/heads/{branch}", self.tip, "")
        repository.git("update-ref", *new)

    def _index(self, repository: Repository) -> None:
        repository.git("index-pack", "--strict", "--stdin", "--fix-thin", feed=self._pack)

    def _compare(self, form: str) -> bytes:
        options = ["-r", "--find-renames", "--ignore-submodules=none", form]
        return self._view.git("diff-tree", *options, self._base, self.tip, limit=MAX_DIFF)


def branch_problem(repository: Repository, branch: str) -> str | None:
    """Why no new branch can have that name."""
    ref = f"refs/heads/{branch}"
    is_odd = branch.startswith("-") or branch in ("HEAD", "@") or "\0" in branch
    if is_odd or repository.text("check-ref-format", "--normalize", ref, fine=(0, 1)) != ref:
        return f"{branch!r} cannot be the name of a branch"
    taken = repository.text("for-each-ref", "--format=%(refname)", "refs/heads").split("\n")
    # One that is checked out may have no commit yet.
    worktrees = repository.text("worktree", "list", "--porcelain").split("\n")
    taken += [line.removeprefix("branch ") for line in worktrees if line.startswith("branch ")]
    for other in filter(None, taken):
        if Path(ref).is_relative_to(other) or Path(other).is_relative_to(ref):
            name = other.removeprefix("refs/heads/")
            return f"there is a branch {name} already" + f", so there can be no {branch}" * (
                name != branch
            )
    return None
