"""Which program to run: the host's if it is there and good enough, and otherwise our own copy."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from . import bundles, cache
from .host import tools
from .host.files import atomic_write, stamp
from .host.tools import Argument, BuildError, Program

OWN = "KEELVM_OWN_PROGRAMS"

# Each program that we run, and the Debian package that has it.
PACKAGES = {
    "bsdtar": "libarchive-tools",
    "debugfs": "e2fsprogs",
    "e2fsck": "e2fsprogs",
    "fallocate": "util-linux",
    "mke2fs": "e2fsprogs",
    "mksquashfs": "squashfs-tools",
    "patchelf": "patchelf",
    "qemu-aarch64": "qemu-user",
    "qemu-img": "qemu-utils",
    "qemu-x86_64": "qemu-user",
    "resize2fs": "e2fsprogs",
    "setpriv": "util-linux",
    "skopeo": "skopeo",
    "sqfs2tar": "squashfs-tools-ng",
    "unshare": "util-linux",
    "unsquashfs": "squashfs-tools",
    "zstd": "zstd",
}
# The option that makes it print its version, and the oldest that will do.
_OLDEST = {
    "bsdtar": ("--version", (3, 3)),
    "debugfs": ("-V", (1, 47)),
    "e2fsck": ("-V", (1, 47)),
    "fallocate": ("--version", (2, 25)),
    "mke2fs": ("-V", (1, 47)),
    "mksquashfs": ("-version", (4, 5)),
    "patchelf": ("--version", (0, 14)),
    "qemu-img": ("--version", (7, 2)),
    "setpriv": ("--version", (2, 33)),
    "skopeo": ("--version", (1, 9)),
    "unshare": ("--version", (2, 33)),
    "unsquashfs": ("-version", (4, 5)),
}


def find(name: str) -> Program:
    """This may download it."""
    path = on_host(name)
    return Program(path) if path and not problem(name, path) else own(name)


def own(name: str) -> Program:
    return bundles.program(PACKAGES[name], name)


def on_host(name: str) -> str | None:
    if os.environ.get(OWN, "0") not in ("", "0"):
        return None
    # An ordinary user's PATH leaves out sbin, where mke2fs is. A relative folder is anyone's.
    folders = [*filter(os.path.isabs, os.get_exec_path()), "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def problem(name: str, path: str) -> str:
    """Why the host's program will not do. Empty if it will."""
    if name == "resize2fs":  # It has no option for its version.
        return problem("mke2fs", other) if (other := on_host("mke2fs")) else "mke2fs is missing"
    if name not in _OLDEST:
        return ""
    option, oldest = _OLDEST[name]

    def ask() -> str:
        said = tools.run([path, option], merge=True, fine=(0, 1)).decode(errors="replace")
        if "busybox" in said.lower() or not (found := re.search(r"(\d+)\.(\d+)", said)):
            return "0.0"
        return found[0]

    try:
        if tuple(map(int, remembered(path, "series", ask).split("."))) < oldest:
            return "{} is not version {}.{} or later".format(path, *oldest)
        if name == "mksquashfs":
            remembered(path, "lz4", lambda: _pack_with_lz4(path))
    except (BuildError, OSError) as error:
        return str(error)
    return ""


def remembered(path: str, question: str, probe: Callable[[], str]) -> str:
    """What `probe` has said of the program as it is now, so that no start has to run it again.

    What it raises is not remembered, since that may pass.
    """
    note = cache.folder() / "probes" / f"{os.path.basename(path)}-{stamp(Path(path))}-{question}"
    with suppress(OSError):
        return note.read_text()
    answer = probe()
    with suppress(OSError):  # The cache may be read-only.
        note.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(note) as draft:
            draft.write_text(answer)
    return answer


def tied_to_parent(command: Sequence[Argument]) -> list[str]:
    """The same command, as one that cannot outlive the thread that starts it."""
    return tools.words([find("setpriv"), "--pdeathsig", "KILL", *command])


def works(command: Sequence[Argument]) -> bool:
    try:
        tools.run(command)
    except (BuildError, OSError):
        return False
    return True


def root_can_mount() -> bool:
    """Whether root may mount here. In a container, it often may not."""
    options = ["--mount-proc", "--pid", "--uts", "--ipc", "--fork"]
    return works([unshare := find("unshare"), *options, unshare, "--version"])


def _pack_with_lz4(path: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        ((scratch := Path(name)) / "empty").mkdir()
        tools.run([path, scratch / "empty", scratch / "disk", "-comp", "lz4", "-mem", "128M"])
    return "works"
