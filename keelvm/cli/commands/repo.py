"""`keelvm repo`: git in and out."""

from collections.abc import Sequence
from pathlib import Path

import click

from ...blocking import Sandbox
from .. import params
from ..output import say, show, write

_here = click.option(
    "-C", "folder", default=".", type=Path, metavar="DIR", help="Your repository.  [default: .]"
)


@click.group()
def repo() -> None:
    """Put a private clone of your repository into a sandbox, and take its work back."""


@repo.command()
@params.name_argument
@click.argument("destination", required=False)
@_here
@params.include_option
@params.user_option
def put(
    name: str, destination: str | None, folder: Path, include: Sequence[str], user: str | None
) -> None:
    """Clone it with your changes to tracked files, and print its path in the guest."""
    with Sandbox.connect(name) as box:
        show(box.repo.put(folder, destination, include=include, user=user))


@repo.command()
@params.name_argument
@_here
def diff(name: str, folder: Path) -> None:
    """Show the work since the put, committed or not, with escape codes as text."""
    with Sandbox.connect(name) as box:
        write(1, box.repo.diff(repo=folder).encode())


@repo.command()
@params.name_argument
@click.argument("branch", required=False)
@_here
def fetch(name: str, branch: str | None, folder: Path) -> None:
    """Make a new branch of the work. By default it is keelvm/NAME."""
    with Sandbox.connect(name) as box:
        work = box.repo.fetch(branch := branch or f"keelvm/{name}", repo=folder)
    if work.commit:
        say(f"made the branch {branch}: +{work.added} -{work.removed} in {work.files} of its files")
    else:
        say("nothing has changed, so there is no new branch")
