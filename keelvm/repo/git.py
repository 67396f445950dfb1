"""Running git in a repository of the host's, without changing it by the way."""

import os
import subprocess
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import IO, Self

from keelvm_build import cache

from ..config.kinds import File
from ..errors import RepoError

MAX_OUTPUT = 512 << 20

_SETTINGS = ["core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false"]
_SETTINGS += ["core.quotePath=false", "core.safecrlf=false"]
_SETTINGS += ["core.fsync=pack,pack-metadata,reference"]  # A sandbox goes once its branch is made.
# Git sets these for a hook or an alias, and they would lead to another repository.
_LOCATING = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX"}
_LOCATING |= {"GIT_COMMON_DIR", "GIT_NAMESPACE"}


class Repository:
    """The working tree that holds a folder. `prefix` is the way from its `top` to that folder."""

    def __init__(self, folder: File) -> None:
        self.top = Path(folder).expanduser().absolute()
        self._env = {name: value for name, value in os.environ.items() if name not in _LOCATING}
        self._env |= {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
        if not self.top.is_dir():
            raise RepoError(f"there is no folder {self.top}")
        try:
            top, self.prefix = (
                self.text("rev-parse", f"--show-{w}") for w in ("toplevel", "prefix")
            )
        except RepoError as error:
            if "not a git repository" not in str(error):
                raise RepoError(f"{self.top} is not in a working tree of git: {error}") from None
            raise RepoError(
                f"{self.top} is not in a git repository. To make it one: git init && git add ."
            ) from None
        self.top = Path(top)

    def git(
        self,
        *words: File,
        feed: bytes | IO[bytes] = b"",
        fine: Container[int] = (0,),
        env: Mapping[str, str] = {},
        limit: int = MAX_OUTPUT,
    ) -> bytes:
        """Run git and return its output, up to `limit`: a guest's pack can unfold without end."""
        command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *words]
        with tempfile.TemporaryFile() as fed, tempfile.TemporaryFile() as messages:
            if isinstance(feed, bytes):
                fed.write(feed)
                feed = fed
            feed.seek(0)
            try:
                process = subprocess.Popen(
                    command,
                    stdin=feed,
                    stdout=subprocess.PIPE,
                    stderr=messages,
                    cwd=self.top,
                    env={**self._env, **env},
                )
            except FileNotFoundError:
                raise RepoError("git is not installed on this machine") from None
            with process:
                assert process.stdout
                if len(output := process.stdout.read(limit + 1)) > limit:
                    process.kill()
                    raise RepoError(f"git {words[0]} prints more than {limit >> 20} MiB")
            if process.returncode not in fine:
                messages.seek(0)
                said = messages.read(2000).decode(errors="replace").strip()
                raise RepoError(f"git {words[0]} failed: {said}")
        return output

    def text(self, *words: File, fine: Container[int] = (0,)) -> str:
        return os.fsdecode(self.git(*words, fine=fine)).removesuffix("\n")

    def names(self, *words: File) -> list[str]:
        """The output of a command that ends each name with a NUL."""
        return os.fsdecode(self.git(*words)).split("\0")[:-1]

    def setting(self, *words: str) -> str:
        return self.text("config", *words, fine=(0, 1))

    def path(self, name: str) -> Path:
        """The path of one of git's own files, wherever a worktree or a submodule keeps it."""
        return self.top / self.text("rev-parse", "--git-path", name)

    def commit(self, name: str) -> str | None:
        return self.text("rev-parse", "-q", "--verify", f"{name}^{{commit}}", fine=(0, 1)) or None

    def current_branch(self) -> str | None:
        """The full ref of the current branch, which may have no commit yet."""
        return self.text("symbolic-ref", "-q", "HEAD", fine=(0, 1)) or None

    @contextmanager
    def on_scratch(self) -> Iterator[tuple[Self, Path]]:
        """The same repository, with its index and its new objects in a temporary folder."""
        with cache.scratch() as folder:
            for name in ("info", "pack"):
                (folder / "objects" / name).mkdir(parents=True)
            (folder / "objects/info/alternates").write_bytes(os.fsencode(self.path("objects")))
            view = copy(self)
            view._env = self._env | {
                "GIT_OBJECT_DIRECTORY": str(folder / "objects"),
                "GIT_INDEX_FILE": str(folder / "index"),
            }
            yield view, folder
