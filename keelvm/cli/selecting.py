"""Choosing several sandboxes for a command: by name, by label, or all."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import anyio
import click

from keelvm_build.host.tools import BuildError
from vsock_rpc import GuestError
from vsock_rpc.internal import run_blocking

from .. import hosts
from ..errors import HostLost, NoSuchSandbox, SandboxError
from ..hosts.base import Handle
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


def handle_of(name: str) -> Handle:
    """Whether or not it runs."""
    return run_blocking(lambda: hosts.find(None).connect(name, stopped_ok=True))


def select(
    names: Sequence[str], labels: Mapping[str, str | None], everything: bool
) -> list[Handle]:
    """A name that no sandbox has fails the command before it does anything."""
    if bool(names) + bool(labels) + everything != 1:
        raise click.UsageError("give names, or --label, or --all")
    chosen = [handle_of(name) for name in dict.fromkeys(names)]
    for info in () if names else run_blocking(lambda: hosts.find(None).list(labels)):
        with suppress(NoSuchSandbox):  # It has gone meanwhile.
            chosen.append(handle_of(info.name))
    return chosen


def for_each(chosen: Sequence[Handle], action: Callable[[Handle], Awaitable[object]]) -> int:
    """Act on several at once, and return the exit code. One's failure does not stop the others."""
    failures = []

    async def attempt(handle: Handle, turn: anyio.Semaphore) -> None:
        async with turn:
            try:
                await action(handle)
            except (SandboxError, GuestError, BuildError, OSError) as error:
                failures.append(error)
                say(str(error))

    async def attempt_all() -> None:
        turn = anyio.Semaphore(_AT_ONCE)
        async with anyio.create_task_group() as group:
            for handle in chosen:
                group.start_soon(attempt, handle, turn)

    run_blocking(attempt_all)
    return int(bool(failures))


def _labels(texts: Sequence[str]) -> dict[str, str | None]:
    wanted: dict[str, str | None] = {}
    for key, equals, value in (text.partition("=") for text in texts):
        if key in wanted:
            raise click.BadParameter(f"{key!r} is given twice, and a sandbox has one value for it")
        wanted[key] = value if equals else None
    return wanted


def is_running(handle: Handle) -> bool:
    """Whether the sandbox runs. A host that does not answer may come back, so that counts too."""
    try:
        return run_blocking(handle.is_running)
    except HostLost:
        return True
