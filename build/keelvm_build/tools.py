"""Finding and running the host's programs."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

# Each program that we run, and the Debian package that has it.
PACKAGES = {
    "dpkg-deb": "dpkg",
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
    "mmdebstrap": "mmdebstrap",
    "patchelf": "patchelf",
    "qemu-system-x86_64": "qemu-system-x86",
    "setpriv": "util-linux",
    "unsquashfs": "squashfs-tools",
    "zstd": "zstd",
}

Argument = str | os.PathLike[str]


class BuildError(Exception):
    """A part could not be built. The message says why, and what to try."""


def find(name: str) -> str:
    # An ordinary user's PATH leaves out sbin, where mke2fs is.
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if path is None:
        raise BuildError(f"{name} is not installed. On Debian: apt install {PACKAGES[name]}")
    return path


def run(
    command: Sequence[Argument],
    *,
    feed: bytes = b"",
    stdin: int | None = None,
    env: Mapping[str, str] | None = None,
) -> bytes:
    """Run a program and return its standard output. A bare name is one of `PACKAGES`."""
    program = os.fspath(command[0])
    done = subprocess.run(
        [program if "/" in program else find(program), *command[1:]],
        input=feed if stdin is None else None,
        stdin=stdin,
        capture_output=True,
        # With SOURCE_DATE_EPOCH set, mksquashfs refuses the times that we give it.
        env={k: v for k, v in {**os.environ, **(env or {})}.items() if k != "SOURCE_DATE_EPOCH"},
    )
    if done.returncode:
        lines = (done.stderr or done.stdout).decode(errors="replace").splitlines()[-15:]
        name = os.path.basename(program)
        raise BuildError("\n  ".join([f"{name} failed with code {done.returncode}:", *lines]))
    return done.stdout
