"""`--secret-command`. It is a flag alone, so that no file or record can bring a command.

Run as a program, this keeps such secrets fresh for a sandbox that outlives our own command.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click
import msgspec

from vsock_rpc.internal import parse_duration

from ..attending import POLL
from ..blocking import Sandbox
from ..config import mounts, secrets
from ..config.secrets import Given
from ..errors import SandboxError
from ..sandbox import handle_of, has_sources
from . import selecting
from .output import say

_FORM = re.compile(r"([^=,]+(?:, ?header=[^=,]+)*)=(.*\S.*)", re.DOTALL)
_TIMEOUT = 120

option = click.option(
    "--secret-command",
    "secret_commands",
    multiple=True,
    metavar="NAME@HOST=COMMAND",
    help="A secret that COMMAND prints. It is run again when that expires, or gets a 401.",
)


class Command(msgspec.Struct):
    """A shell command that prints a secret's value and, on a second line, how long it lasts."""

    name: str
    text: str
    folder: bytes
    last: secrets.Fresh | None = None
    is_handed_over: bool = False  # `last` comes from another process, and is yet to be used.

    def __call__(self) -> secrets.Fresh:
        if not (self.last and self.is_handed_over):
            self.last = self._run()
        self.is_handed_over = False
        return self.last

    def _run(self) -> secrets.Fresh:
        """Run the command. Its output is secret, so no error shows it."""
        subject = f"the command for the secret {self.name}"
        try:
            done = subprocess.run(
                self.text,
                shell=True,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise SandboxError(f"{subject} took more than {_TIMEOUT} s") from None
        if done.returncode:
            raise SandboxError(f"{subject} failed with exit code {done.returncode}")
        lines = done.stdout.decode(errors="replace").strip().splitlines()
        try:
            [value] = lines[:-1] or lines
            return (value, parse_duration(lines[1].strip())) if lines[1:] else value
        except ValueError:
            raise SandboxError(
                f"{subject} has to print the value, and at most a second line such as 55m"
            ) from None


def added(given: Iterable[str], flags: Sequence[str], mounted: Iterable[str]) -> Given:
    """The option `secrets`, with a function for each of `flags`."""
    folder = Path.cwd()
    writable = (Path(m.host).expanduser() for m in map(mounts.parse, mounted) if m.is_writable)
    if flags and any(folder.is_relative_to(path.resolve()) for path in writable):
        # git, python and many others run what they find in their working folder.
        say("the guest can write to this folder, so --secret-command runs in your home")
        folder = Path.home()
    specs: dict[str, Command | None] = dict.fromkeys(given)
    for flag in flags:
        if not (found := _FORM.fullmatch(flag)):
            raise click.BadParameter("expected NAME@HOST=COMMAND", param_hint="--secret-command")
        specs[found[1]] = Command(secrets.name_of(found[1]), found[2], os.fsencode(folder))
    return specs


def hand_over(sandbox: str, given: Given | None) -> None:
    """Leave its commands to a process of their own, which ends when the sandbox does."""
    functions = secrets.passed(given).values()
    if not (commands := [one for one in functions if isinstance(one, Command)]):
        return
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, sandbox],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert helper.stdin
    assert helper.stdout
    with helper.stdin:  # Anyone can read a command line.
        helper.stdin.write(msgspec.msgpack.encode(commands))
    with helper.stdout:
        if helper.stdout.readline() != b"ready\n":
            raise SandboxError(f"{sandbox} runs, but nothing renews its secrets: try again")


def _keep_fresh(sandbox: str, commands: Mapping[str, Command]) -> None:
    with Sandbox.connect(sandbox) as box:
        box.update(secrets=commands)
        print("ready", flush=True)
        while has_sources(box) and selecting.is_running(handle_of(box)):
            time.sleep(POLL)


if __name__ == "__main__":
    _given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Command])
    _keep_fresh(
        sys.argv[1], {c.name: msgspec.structs.replace(c, is_handed_over=True) for c in _given}
    )
