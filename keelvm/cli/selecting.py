"""Choosing several sandboxes for a command: by name, by label, or all."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import anyio
import click

from keelvm_build.host.tools import BuildError
from vsock_rpc import GuestError
from vsock_rpc.internal import run_blocking

from ..errors import NoSuchSandbox, SandboxError
from ..home import listing
from ..home.folders import Folder
from . import params
from .output import say
from .params import F

_AT_ONCE = 8


def names_argument(function: F) -> F:
    complete = params.sandbox_names
    return click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=complete)(function)


def label_option(function: F) -> F:
    return click.option(
        "-l",
        "--label",
        "labels",
        multiple=True,
        metavar="KEY[=VALUE]",
        callback=lambda ctx, param, texts: _labels(texts),
        help="Those that have this label. Given several, all of them.",
    )(function)


def options(function: F) -> F:
    everything = click.option("-a", "--all", "everything", is_flag=True, help="Every sandbox.")
    return params.together(names_argument, label_option, everything)(function)


def select(
    names: Sequence[str], labels: Mapping[str, str | None], everything: bool
) -> list[Folder]:
    """A name that no sandbox has fails the command before it does anything."""
    if bool(names) + bool(labels) + everything != 1:
        raise click.UsageError("give names, or --label, or --all")
    chosen = [Folder.existing(name) for name in dict.fromkeys(names)]
    for info in () if names else listing.all_sandboxes(labels):
        with suppress(NoSuchSandbox):  # It has gone meanwhile.
            chosen.append(Folder.existing(info.name))
    return chosen


def for_each(chosen: Sequence[Folder], action: Callable[[Folder], Awaitable[object]]) -> int:
    """Act on several at once, and return the exit code. One's failure does not stop the others."""
    failures = []

    async def attempt(folder: Folder, turn: anyio.Semaphore) -> None:
        async with turn:
            try:
                await action(folder)
            except (SandboxError, GuestError, BuildError, OSError) as error:
                failures.append(error)
                say(str(error))

    async def attempt_all() -> None:
        turn = anyio.Semaphore(_AT_ONCE)
        async with anyio.create_task_group() as group:
            for folder in chosen:
                group.start_soon(attempt, folder, turn)

    run_blocking(attempt_all)
    return int(bool(failures))


def _labels(texts: Sequence[str]) -> dict[str, str | None]:
    wanted: dict[str, str | None] = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if key in wanted:
            raise click.BadParameter(f"{key!r} is given twice, and a sandbox has one value for it")
        wanted[key] = value if equals else None
    return wanted
