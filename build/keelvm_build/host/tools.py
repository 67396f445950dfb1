"""Finding and running the host's programs."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

# Each program that we run, and the Debian package that has it.
PACKAGES = {
    "apt-config": "apt",
    "bsdtar": "libarchive-tools",
    "cp": "coreutils",
    "debugfs": "e2fsprogs",
    "dpkg-deb": "dpkg",
    "e2fsck": "e2fsprogs",
    "fakeroot": "fakeroot",
    "fallocate": "util-linux",
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "patchelf": "patchelf",
    "qemu-img": "qemu-utils",
    "qemu-system-aarch64": "qemu-system-arm",
    "qemu-system-x86_64": "qemu-system-x86",
    "resize2fs": "e2fsprogs",
    "setpriv": "util-linux",
    "skopeo": "skopeo",
    "sqfs2tar": "squashfs-tools-ng",
    "unshare": "util-linux",
    "unsquashfs": "squashfs-tools",
    "zstd": "zstd",
}
# Only the tuned kernel needs these.
COMPILER = {name: name for name in ("bc", "bison", "flex", "gcc", "make")} | {"strip": "binutils"}
# Only a guest of another architecture needs these. qemu-user recommends binfmt handlers.
_FOREIGN = {
    "qemu-aarch64": "--no-install-recommends qemu-user",
    "qemu-x86_64": "--no-install-recommends qemu-user",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu",
    "x86_64-linux-gnu-gcc": "gcc-x86-64-linux-gnu",
}
# Only a user other than root needs these.
_UIDMAP = {"newuidmap": "uidmap", "newgidmap": "uidmap"}

Argument = str | os.PathLike[str]


class BuildError(Exception):
    """A part could not be built. The message says why, and what to try."""


def find(name: str) -> str:
    # An ordinary user's PATH leaves out sbin, where mke2fs is.
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        package = (PACKAGES | COMPILER | _FOREIGN | _UIDMAP)[name]
        raise BuildError(f"{name} is not installed. On Debian: apt install {package}")
    return path


def tied_to_parent(command: Sequence[str]) -> list[str]:
    """The same command, as one that cannot outlive the thread that starts it."""
    return [find("setpriv"), "--pdeathsig", "KILL", *command]


def run(
    command: Sequence[Argument],
    *,
    feed: bytes = b"",
    stdout: int = subprocess.PIPE,
    merge: bool = False,
    env: Mapping[str, str] | None = None,
    cwd: Argument | None = None,
    fine: Container[int] = (0,),
    title: str | None = None,
) -> bytes:
    """Run a program and return its standard output. A bare name is one of `PACKAGES`.

    `title` names it in an error, where the command begins with a wrapper.
    """
    done = subprocess.run(
        _located(command),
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


@contextmanager
def feeding(
    command: Sequence[Argument], *, stdout: int | None = None, env: Mapping[str, str] | None = None
) -> Iterator[IO[bytes]]:
    """Run a program on what the block writes."""
    with tempfile.TemporaryFile() as messages:
        process = subprocess.Popen(
            _located(command),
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
    cwd: Argument | None = None,
) -> None:
    """Run a program, and pass each line of its standard error to `keep` as it comes.

    The lines that it keeps go into the error, if the program fails. If it raises, the program is
    killed.
    """
    with subprocess.Popen(
        _located(command), stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.PIPE, cwd=cwd
    ) as process:
        assert process.stderr
        try:
            messages = b"".join(line for line in process.stderr if keep(line))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise _failure(command, process.returncode, messages)


@contextmanager
def explained_by(*checks: Callable[[], None]) -> Iterator[None]:
    """If the block fails, put the complaint of the first check that fails in front of its error.

    They do not run beforehand, so they never refuse an unusual host on which the block works.
    """
    try:
        yield
    except BuildError as error:
        try:
            for check in checks:
                check()
        except BuildError as cause:
            raise BuildError(f"{cause}\n{error}") from None
        raise


def copy_sparse(source: Argument, target: Argument, *, dig: bool = False) -> None:
    """A reflink where the filesystem has them. Holes stay, and with `dig` zeros become holes."""
    sparse = "--sparse=always" if dig else "--sparse=auto"
    run(["cp", "--reflink=auto", sparse, "--no-preserve=mode", "--", source, target])


def _located(command: Sequence[Argument]) -> list[Argument]:
    program = os.fspath(command[0])
    return [program if "/" in program else find(program), *command[1:]]


def _environment(extra: Mapping[str, str] | None) -> dict[str, str]:
    # With SOURCE_DATE_EPOCH set, mksquashfs refuses the times that we give it.
    return {k: v for k, v in {**os.environ, **(extra or {})}.items() if k != "SOURCE_DATE_EPOCH"}


def _failure(command: Sequence[Argument], code: int, output: bytes) -> BuildError:
    lines = output.decode(errors="replace").splitlines()[-15:]
    name = os.path.basename(command[0])
    return BuildError("\n  ".join([f"{name} failed with code {code}:", *lines]))
