"""Running programs on the host. `programs.find` says which."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple


class BuildError(Exception):
    """A part could not be built. The message says why, and what to try."""


class Program(NamedTuple):
    path: str
    loader: tuple[str, ...] = ()  # For one of our own copies: the words that come before it.
    options: tuple[str, ...] = ()  # And those that follow.


Argument = str | os.PathLike[str] | Program


def words(command: Sequence[Argument]) -> list[str]:
    return [
        word
        for one in command
        for word in (
            (*one.loader, one.path, *one.options) if isinstance(one, Program) else [os.fspath(one)]
        )
    ]


def run(
    command: Sequence[Argument],
    *,
    feed: bytes = b"",
    stdout: int = subprocess.PIPE,
    merge: bool = False,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    fine: Container[int] = (0,),
    title: str | None = None,
) -> bytes:
    """Run a program and return its standard output.

    `title` names it in an error, where the command begins with a wrapper.
    """
    done = subprocess.run(
        words(command),
        input=feed,
        stdout=stdout,
        stderr=subprocess.STDOUT if merge else subprocess.PIPE,
        env=_environment(env),
        cwd=cwd,
    )
    if done.returncode not in fine:
        raise _failure(
            [title] if title else command, done.returncode, done.stderr or done.stdout or b""
        )
    return done.stdout


def head(command: Sequence[Argument], size: int) -> bytes:
    """The beginning of a program's output, however it ends."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words(command), **streams) as process:  # type: ignore[call-overload]
        found: bytes = process.stdout.read(size)
        process.kill()
    return found


@contextmanager
def feeding(
    command: Sequence[Argument], *, stdout: int | None = None, env: Mapping[str, str] | None = None
) -> Iterator[IO[bytes]]:
    """Run a program on what the block writes."""
    with tempfile.TemporaryFile() as messages:
        process = subprocess.Popen(
            words(command),
            stdin=subprocess.PIPE,
            stdout=messages if stdout is None else stdout,
            stderr=messages,
            env=_environment(env),
        )
        assert process.stdin
        with suppress(PermissionError):  # With more room, it and we wait less for each other.
            fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, 1 << 20)
        try:
            with suppress(BrokenPipeError), process.stdin:  # Its own message says more.
                yield process.stdin
        finally:
            process.wait()
        if process.returncode:
            messages.seek(0)
            raise _failure(command, process.returncode, messages.read())


def watch(
    command: Sequence[Argument],
    keep: Callable[[bytes], bool],
    *,
    stdout: int,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run a program, and pass each line of its standard error to `keep` as it comes.

    The lines that it keeps go into the error, if the program fails. If it raises, the program is
    killed.
    """
    with subprocess.Popen(
        words(command),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=_environment(env),
    ) as process:
        assert process.stderr
        try:
            messages = b"".join(line for line in process.stderr if keep(line))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise _failure(command, process.returncode, messages)


def _environment(extra: Mapping[str, str] | None) -> dict[str, str]:
    # With SOURCE_DATE_EPOCH set, mksquashfs refuses the times that we give it.
    return {k: v for k, v in {**os.environ, **(extra or {})}.items() if k != "SOURCE_DATE_EPOCH"}


def _failure(command: Sequence[Argument], code: int, output: bytes) -> BuildError:
    lines = output.decode(errors="replace").splitlines()[-15:]
    name = os.path.basename(command[0].path if isinstance(command[0], Program) else command[0])
    return BuildError("\n  ".join([f"{name} failed with code {code}:", *lines]))
