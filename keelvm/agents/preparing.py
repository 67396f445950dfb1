"""Making a new sandbox ready for an agent: its user, the clone, the settings and the set-up."""

import logging
import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from keelvm_build import cache, toolbox
from keelvm_build.architectures import Arch
from vsock_rpc.internal import in_thread, printable_lines

from ..config import rulefiles
from ..errors import NotOffered, SandboxError
from ..repo import calls
from ..repo.outgoing import Clone
from ..sandbox import AsyncSandbox
from ..tasks import threaded
from . import refusals, settings
from .access import Access
from .records import Record
from .spec import Spec

log = logging.getLogger("keelvm")

STATE = ".local/state/keelvm"  # In the agent's home.
# Enough for pip, npm, apt, cargo, go and `git clone`, and for no upload.
DOWNLOADS = "*,only=GET:/*,only=POST:/*/git-upload-pack,only=POST:/*/*/git-upload-pack"

_UNTRACKED = """cd "$(git rev-parse --show-toplevel)" || exit
untracked() { git -c core.quotePath=false ls-files --others --exclude-standard; }
"""
_NOTE = _UNTRACKED + "{ echo /; untracked; } > .git/keelvm-before && sync"
_IGNORE_NEW = _UNTRACKED + (
    "untracked | grep -vxFf .git/keelvm-before | "
    r"sed 's/[][*?\\ ]/\\&/g; s,^,/,' >> .git/info/exclude"
)


async def provide(box: AsyncSandbox, arch: Arch) -> tuple[str, str]:
    """Set up an image that has the toolbox. Returns the agent's user, and that user's home."""
    script = Path(__file__).with_name("provide.sh").read_text()
    try:
        own = await box.run(["sh", "-c", "id -u"], workdir="/", text=True, max_output=100)
    except FileNotFoundError:
        raise SandboxError("an agent needs an image with a shell, and this has no sh") from None
    words = [toolbox.MOUNT, own.stdout.strip(), arch.loader, arch.libraries]
    done = await box.run(
        ["sh", "-c", script, "keelvm: make the agent's user", *words],
        user="0",
        workdir="/",
        text=True,
        max_output=4096,
    )
    if done.exit_code or not (found := re.fullmatch(r"(\S+)\n(/.*)\n", done.stdout)):
        said = printable_lines(own.stderr + done.stderr).strip()
        raise SandboxError(f"this image cannot be made ready for an agent: {said}")
    return found[1], found[2]


async def furnish(
    box: AsyncSandbox, record: Record, spec: Spec, access: Access, clone: Clone
) -> None:
    """Put the clone and the agent's settings into its home."""
    top = f"{record.home.rstrip('/')}/{clone.source.top.name or 'repo'}"
    record.workdir = await calls.send(box.repo, clone, top, record.user)
    async with threaded(cache.scratch()) as folder:
        (folder / STATE).mkdir(parents=True)
        words = access.words | {"{repo}": top}
        await in_thread(partial(settings.write, spec, folder, words, access.values))
        await box.files.upload(folder, record.home, sync=False, user=record.user)


async def set_up(
    box: AsyncSandbox,
    record: Record,
    command: str,
    *,
    kept: Sequence[str],
    extra: Sequence[str] | None,
    on_output: Callable[[bytes], object],
) -> None:
    """Run the command with `extra` rules, which by default allow downloads. `kept` stay after."""
    if extra is None:
        is_open = any(rule.pattern == "*" for rule in rulefiles.parse_rules(kept))
        extra = [] if is_open else await _offered(box, DOWNLOADS)
    if extra:
        await box.allow(*extra)
    await note_files(box, record)
    # Detached, so that a server which it starts is there for the agent.
    job = await box.spawn(
        with_own_programs(command),
        user=record.user,
        workdir=record.workdir,
        detach=True,
        max_output=8192,
        text=True,
    )
    async for chunk in job.chunks():
        on_output(chunk.data)
    if (done := await job.wait()).exit_code:
        lines = [line[:300] for line in printable_lines(done.stdout).splitlines()[-15:]]
        if missing := refusals.missing(await box.egress_log()):
            flags = " ".join(f"--setup-allow {shlex.quote(rule)}" for rule in missing[:5])
            lines.append(f"To allow what it was refused: {flags}")
        raise SandboxError("\n  ".join([f"the set-up failed with code {done.exit_code}", *lines]))
    if extra:
        await box.deny(*{rule.pattern for rule in rulefiles.parse_rules(extra)})
        await box.allow(*kept)
    await ignore_new_files(box, record)


async def note_files(box: AsyncSandbox, record: Record) -> None:
    await box.run(
        ["sh", "-c", _NOTE, "keelvm: note the untracked files"],
        user=record.user,
        workdir=record.workdir,
        max_output=0,
    )


async def ignore_new_files(box: AsyncSandbox, record: Record) -> None:
    """Since `note_files`. What a set-up or a check has made is not the agent's work."""
    await box.run(
        ["sh", "-c", _IGNORE_NEW, "keelvm: ignore the new ones"],
        user=record.user,
        workdir=record.workdir,
        max_output=0,
    )


def with_own_programs(command: str) -> str:
    """With its errors in order, and with the folder where pip puts a user's programs."""
    return f"exec 2>&1; PATH=$PATH:$HOME/.local/bin\n{command}"


async def _offered(box: AsyncSandbox, rule: str) -> list[str]:
    try:
        await box.allow(rule)
    except NotOffered:
        log.warning("this server offers no downloads to the set-up: see --setup-allow")
        return []
    log.warning("the set-up may download from the public internet, and the agent may not")
    return [rule]
