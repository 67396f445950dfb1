"""What the host keeps of each run, in KEELVM_HOME/agents/NAME."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from keelvm_build.host import locks
from keelvm_build.host.files import atomic_write

from .. import home
from ..errors import AlreadyRunning, SandboxError

FORMAT = 1
LABEL = "keelvm.agent"


class Attempt(Struct, kw_only=True):
    """How one attempt of `run_agent` has ended."""

    name: str  # Pass it as `name` to go on with the conversation, if the sandbox `is_kept`.
    branch: str | None = None  # None if nothing has changed.
    files: int = 0
    added: int = 0  # Lines.
    removed: int = 0
    exit_code: int | None = None  # The agent's. None if it did not come to an end.
    check_passed: bool | None = None  # None if there was no check.
    transcript: str | None = None  # A file's path or, after a session on a terminal, a folder's.
    refused: list[str] = []  # The rules that would have allowed what it was refused.
    left_behind: list[str] = []  # Work that no branch can carry.
    problem: str | None = None  # A failure that is not the agent's own.
    is_kept: bool = True


class Record(Struct, kw_only=True):
    """Of a run with several attempts, each has a record too, which names the `snapshot`."""

    format: int = FORMAT
    id: str  # Its sandboxes have it as the label LABEL.
    name: str
    agent: str
    repository: str
    host: str
    branch: str
    keep: bool  # Whether the user has named it.
    prompt: str | None = None  # Of the last turn. None if that was on a terminal.
    arguments: list[str] = []
    check: str | None = None
    variables: list[str] = []  # The names of the user's. Their values may be secret.
    secrets: list[str] = []  # The user's own, as NAME@HOST.
    attempts: list[str] = []
    snapshot: str | None = None
    # "working" lasts until the host has taken the turn's work, whatever the agent does meanwhile.
    stage: Literal["preparing", "waiting", "working", "checking", "done"] = "preparing"
    user: str = ""
    home: str = ""
    workdir: str = ""
    turn: int = 0
    offset: int = 0  # Where this turn begins in the transcript.
    began: float = 0.0
    result: Attempt | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the agent's last turn has ended, and not well."""
        return self.stage == "done" and bool(self.result and self.result.exit_code != 0)

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def save(self) -> None:
        # Not msgspec's own encoder, which refuses a path or an argument that is not UTF-8.
        with atomic_write(self.folder / "run.json") as draft:
            draft.write_text(json.dumps(msgspec.to_builtins(self), indent=2))


def folder_of(name: str) -> Path:
    return home.subfolder("agents") / home.check_name(name)


def load(name: str) -> Record | None:
    if not (path := folder_of(name) / "run.json").exists():
        return None
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict)
        if (version := fields.get("format")) != FORMAT:
            raise SandboxError(f"{path} has format {version}, from a newer keelvm: upgrade it")
        return msgspec.convert(fields, Record)
    except ValueError as error:
        raise SandboxError(f"{path} is damaged: {error}") from None


@contextmanager
def held(name: str) -> Iterator[None]:
    """Lock a run's folder for this process. A folder that gets no record is removed again."""
    (folder := folder_of(name)).mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.locked(folder / "lock", mode=fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise AlreadyRunning(f"another `keelvm agent` is attending to {name}") from None
        try:
            yield
        finally:
            if os.listdir(folder) == ["lock"]:
                shutil.rmtree(folder)
