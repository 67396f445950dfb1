"""The options that several commands share."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click

from keelvm_build import architectures
from vsock_rpc.internal import parse_duration, parse_size

from ..home import folders, snapshots
from .envfile import read_env_file

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, path_type=Path)


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def sandbox_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return [folder.name for folder in folders.every() if folder.name.startswith(begun)]


def snapshot_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return [path.name for path in snapshots.every() if path.name.startswith(begun)]


def name_argument(function: F) -> F:
    return click.argument("name", shell_complete=sandbox_names)(function)


def size_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=lambda text: parse_size(text), metavar="SIZE", help=help)


def duration_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, type=lambda text: parse_duration(text), metavar="TIME", help=help)


def user_option(function: F) -> F:
    help = "[default: the sandbox's]"
    return click.option("-u", "--user", metavar="USER[:GROUP]", help=help)(function)


def login_options(function: F) -> F:
    return together(
        click.option("-w", "--workdir", metavar="DIR", help="[default: the image's, or home]"),
        click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable."),
        click.option("--env-file", type=FILE, multiple=True, help="Set those in a .env file."),
    )(function)


def job_options(function: F) -> F:
    return together(
        click.option("-i", "--interactive", is_flag=True, help="Pass standard input on."),
        click.option("-t", "--tty", is_flag=True, help="Give the command a terminal."),
        click.option("-d", "--detach", is_flag=True, help="Print the job's id and return."),
        login_options,
        duration_option("--timeout", "Kill the job after this long, and exit with 124."),
        size_option("--max-memory", "Limit the job's memory."),
        click.option("--max-pids", type=int, help="Limit its processes and threads."),
        click.option("--max-cpus", type=float, help="Limit its CPU time, as in 0.5."),
    )(function)


def output_option(function: F) -> F:
    path = click.Path(path_type=Path)
    return click.option("-o", "--output", required=True, type=path, metavar="FILE")(function)


def arch_option(function: F) -> F:
    return click.option(
        "--arch",
        type=click.Choice(list(architectures.BY_NAME)),
        callback=lambda ctx, param, name: architectures.choose(name),
        help="The guest's architecture.  [default: the host's]",
    )(function)


def include_option(function: F) -> F:
    help = "Also send this untracked or ignored file, folder or pattern."
    return click.option("--include", multiple=True, metavar="PATH", help=help)(function)


def json_option(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(function)


def environment(files: Iterable[Path], settings: Iterable[str]) -> dict[str, str]:
    """A name with no value takes ours, as with docker."""
    pairs = [pair for file in files for pair in read_env_file(file)]
    for setting in settings:
        name, equals, text = setting.partition("=")
        pairs.append((name, text if equals else None))
    filled = ((name, os.environ.get(name) if value is None else value) for name, value in pairs)
    return {name: value for name, value in filled if value is not None}


class NameThenCommand(click.Command):
    """Our options may come before or after NAME. From the command on, all words are its own."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options, words = self._split(ctx, args)
        if words:
            more, command = self._split(ctx, words[1:])
            args = [*options, *more, "--", words[0], *command]
        return super().parse_args(ctx, args)

    def _split(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        values = self.make_parser(ctx).parse_args(list(args))[0]
        rest = values["command"] if isinstance(values["command"], tuple) else ()
        count = len(rest) + isinstance(values["name"], str)
        options, words = args[: len(args) - count], args[len(args) - count :]
        return options[:-1] if options[-1:] == ["--"] else options, words
