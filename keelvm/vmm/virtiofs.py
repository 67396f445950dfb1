"""Serving a folder of the host to a QEMU guest, with a virtiofsd that is confined to it."""

import os
import socket
import subprocess
from collections.abc import Sequence

from keelvm_build.host import namespaces, tools

from ..errors import SandboxError
from .machine import spawn

_SOCKET = "virtiofs.sock"
_ALL_IDS = 2**32 - 1


def confinement() -> list[str]:
    """The options by which virtiofsd makes the folder its root. Raises if this host allows none."""
    if not os.geteuid():
        kind = "namespace" if namespaces.root_can_mount() else "chroot"
        return ["--sandbox", kind, "--modcaps=-mknod:-setfcap"]
    try:
        tools.run(["unshare", "--map-root-user", "--mount-proc", "--pid", "--fork", "true"])
    except tools.BuildError as error:
        raise SandboxError(
            f"a mounted folder needs user namespaces, which this host denies you: {error}"
        ) from None
    return ["--sandbox", "namespace"]


def options(folder: str, owner: tuple[int, int], *, read_only: bool) -> list[str]:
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
