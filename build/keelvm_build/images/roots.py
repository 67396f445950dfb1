"""What every image's root is checked for, and gets last."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from harness_loader import image
from harness_loader.image import Defaults

from .. import architectures, cache, disks
from ..architectures import Arch
from ..host.tools import BuildError
from .settings import USERS
from .tree import Tree

# The first three are regular files in most roots: unsquashfs 4.5 fails to follow a symlink.
PROGRAMS = ("usr/bin/dash", "usr/bin/env", "bin/busybox", "bin/sh", "bin/bash", "sbin/init")
PROGRAM_HEAD = 20  # The bytes that tell a program's architecture.


def finish(tree: Tree, defaults: Defaults, arch: Arch, title: str) -> None:
    """Check that jobs can run in it with these defaults, and store them in it."""
    if not tree.top:
        raise BuildError(f"{title} is empty")
    check_architecture("the root", lambda path: tree.read(path, PROGRAM_HEAD), arch)
    if not tree.find("bin/sh"):
        cache.log.warning("the root has no /bin/sh, so it runs only commands given as lists")
    _check_user(tree, defaults.user)
    tree.make_folder(defaults.workdir or "/")
    tree.add_file(image.PATH, msgspec.json.encode(defaults))


def check_architecture(title: str, read: Callable[[str], bytes], arch: Arch) -> None:
    """`read` gives at least the beginning of a file in the root."""
    path, found = _first_program(read)
    if found not in (None, arch.name):
        arch.refuse(f"/{path} in {title}", str(found))


def check_image_architecture(title: str, disk: Path, arch: Arch) -> None:
    check_architecture(title, partial(disks.read_head, disk, size=PROGRAM_HEAD), arch)


def image_architecture(disk: Path) -> str | None:
    return _first_program(partial(disks.read_head, disk, size=PROGRAM_HEAD))[1]


def _first_program(read: Callable[[str], bytes]) -> tuple[str, str | None]:
    """A root goes by the first of `PROGRAMS` that it has. One with none has no architecture."""
    found = ((path, architectures.of_elf(read(path))) for path in PROGRAMS)
    return next(((path, name) for path, name in found if name), ("", None))


def _check_user(tree: Tree, spec: str | None) -> None:
    for name, table in zip((spec or "").split(":"), (USERS, "etc/group"), strict=False):
        known = {line.partition(b":")[0] for line in tree.read(table, 16 << 20).splitlines()}
        if name not in ("", "root") and not name.isdigit() and name.encode() not in known:
            raise BuildError(f"jobs would run as {spec!r}, but /{table} has no {name!r}")
