"""Serving a folder of the host to a QEMU guest, with a virtiofsd that is confined to it."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence

from keelvm_build import bundles, programs
from keelvm_build.host import tools
from keelvm_build.host.tools import Argument

from ..errors import SandboxError
from .machine import spawn

_SOCKET = "virtiofs.sock"
_ALL_IDS = 2**32 - 1
_LANDLOCK = ["--no-new-privs", "--landlock-access=fs"]
_CHANGES = ",write-file,truncate,refer,remove-file,remove-dir"
_CHANGES += ",make-reg,make-dir,make-sym,make-fifo,make-sock"


def command(folder: str, owner: tuple[int, int], *, read_only: bool) -> list[str]:
    """The whole command, but for its socket. Raises if this host has no way to confine it."""
    server = bundles.program("virtiofsd", "virtiofsd")
    words: list[Argument] = [server, *_options(folder, owner, read_only=read_only)]
    if (kind := confinement()) != "landlock":
        no_devices = ["--modcaps=-mknod:-setfcap"] * (not os.geteuid())
        return tools.words([*words, "--sandbox", kind, *no_devices])
    # Landlock does not cover a file's attributes. virtiofsd changes only those of files that it has
    # looked up, which it does with openat2's RESOLVE_IN_ROOT, so no ".." leads out.
    rules = {
        f"execute,read-file:{bundles.folder('virtiofsd')}",
        *(f"read-file:{path}" for path in ("/proc/self", "/proc/sys/fs/nr_open")),
        f"read-file,read-dir{_CHANGES * (not read_only)}:{folder}",
    }
    limits = [f"--landlock-rule=path-beneath:{rule}" for rule in sorted(rules)]
    return tools.words([programs.own("setpriv"), *_LANDLOCK, *limits, *words, "--sandbox", "none"])


def confinement() -> str:
    """How this host lets us keep virtiofsd within a folder."""
    if not os.geteuid():
        return "namespace" if programs.root_can_mount() else "chroot"
    unshare = programs.find("unshare")
    isolated = ["--map-root-user", "--mount-proc", "--pid", "--fork"]
    if programs.works([unshare, *isolated, unshare, "--version"]):
        return "namespace"
    setpriv, anything = programs.own("setpriv"), "--landlock-rule=path-beneath:execute,read-file:/"
    if programs.works([setpriv, *_LANDLOCK, anything, setpriv, "--version"]):
        return "landlock"
    raise SandboxError(
        "a mounted folder needs user namespaces, or Landlock as in Linux 6.2 and later, "
        "and this host gives you neither. Copy the folder in with `keelvm cp`"
    )


def _options(folder: str, owner: tuple[int, int], *, read_only: bool) -> list[str]:
    """All files are `owner`'s in the guest, and all that the guest makes are ours on the host."""
    # With a cache, the guest would see a file that the host has just written as it was before.
    words = [f"--shared-dir={folder}", "--cache=never", "--allow-mmap", "--log-level=error"]
    for kind, ours, theirs in zip(("uid", "gid"), (os.geteuid(), os.getegid()), owner, strict=True):
        words.append(f"--translate-{kind}=squash-guest:0:{ours}:{_ALL_IDS}")
        words.append(f"--translate-{kind}=squash-host:0:{theirs}:{_ALL_IDS}")
    return [*words, *["--readonly"] * read_only]


def serve(command: Sequence[str]) -> socket.socket:
    """Start a virtiofsd, and return the connection for QEMU. It ends when that is closed."""
    with socket.create_server(_SOCKET, family=socket.AF_UNIX) as listener:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(_SOCKET)
        os.unlink(_SOCKET)
        spawn([*command, f"--fd={listener.fileno()}"], [listener.fileno()], subprocess.DEVNULL)
    return connection


def try_out(command: Sequence[str]) -> None:
    """Raise unless it starts, and ends well once its client has hung up."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/{_SOCKET}", family=socket.AF_UNIX) as listener,
    ):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(listener.getsockname())
        words = [*command, f"--fd={listener.fileno()}"]
        done = subprocess.run(words, pass_fds=[listener.fileno()], capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise SandboxError(f"virtiofsd failed with code {done.returncode}: {said}")
