"""An ext4 root with the runtime baked in, for a kernel that boots it with no initramfs."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import bundles, cache, ext4, programs, runtime
from .architectures import HOST, Arch
from .host import sparse, tools
from .host.files import atomic_write
from .host.tools import BuildError, Program
from .images import archives, making, roots, tree
from .images.making import Recipe

INIT = "/sbin/keelvm-init"

_ROOM = 2 << 30
_ROOM_FOR_RUNTIME = 64 << 20
_INODES = 400
_MOUNT_POINTS = ("dev", "proc", "sys")  # The kernel mounts /dev before the init can make it.
_NOT_OURS = f"the root has a {runtime.FOLDER} of its own, which is where the runtime goes"
_OUR_NAME = re.compile(r"[\w.+-]+", re.ASCII)


def build(recipe: Recipe, target: Path, size: int | None = None) -> None:
    with atomic_write(target) as draft, cache.scratch() as scratch:
        source = Path(recipe.source) if isinstance(recipe.source, str) and recipe.source else None
        if not source or not (space := ext4.space(source)):
            with making.open_tree(recipe, target) as root:
                _from_tree(root, scratch, draft, size, recipe.arch)
            return
        if not recipe.is_plain:
            raise BuildError("an ext4 is taken as it is, without packages, a script or defaults")
        if target.exists() and target.samefile(source):
            raise BuildError(
                f"{target} is the source, which is never changed: choose another output"
            )
        check_architecture(source, recipe.arch)
        sparse.copy(source, draft)
        _make_room(draft, space, size)
        _into_ext4(scratch, draft, recipe.arch)


def check_architecture(disk: Path, arch: Arch) -> None:
    roots.check_architecture(str(disk), lambda path: ext4.query(disk, f"cat /{path}"), arch)


def _from_tree(root: tree.Tree, scratch: Path, draft: Path, size: int | None, arch: Arch) -> None:
    old = root.top.pop(runtime.NAME.encode(), None)
    if old and runtime.MARK.encode() not in (old.children or ()):
        raise BuildError(_NOT_OURS)
    archives.add_folder(root, runtime.folder(arch), runtime.NAME)
    root.add_file(INIT, runtime.LAUNCHER, 0o755)
    for name in _MOUNT_POINTS:
        root.make_folder(name)
    entries = sum(1 for _ in root.walk())
    needed = (root.size(holes=False) + entries * 4096) * 11 // 10 + (128 << 20) >> 20 << 20
    if size is not None and size < needed:
        raise BuildError(f"this root needs a size of at least {needed >> 20}M")
    size = size or needed + _ROOM
    draft.touch()
    os.truncate(draft, size)
    (staging := scratch / "root").mkdir()
    inodes = max(entries * 2, size >> 14)
    with _fakeroot() as (faked, env):
        # The tar is our own: see `Tree.write`. fakeroot misreads how GNU tar makes some files.
        unpack = ["-xpSf", "-", "--numeric-owner", "--xattrs", "-C", str(staging)]
        with tools.feeding([faked("libarchive-tools", "bsdtar"), *unpack], env=env) as pipe:
            root.write(pipe)
        # Only a chmod makes such a file readable underneath.
        closed: list[tools.Argument] = [
            faked("findutils", "find"),
            str(staging),
            "-type",
            "f",
            "!",
            "-perm",
            "-400",
        ]
        tools.run([*closed, "-exec", faked("coreutils", "chmod"), "u-r", "{}", "+"], env=env)
        mke2fs = ext4.mke2fs(faked("e2fsprogs", "mke2fs"))
        tools.run([*mke2fs, "-N", str(inodes), "-d", staging, draft], env=env)


@contextmanager
def _fakeroot() -> Iterator[tuple[Callable[[str, str], Program], dict[str, str]]]:
    """Lets an ordinary user keep owners and devices. Only our own programs suit our own library."""
    command = programs.tied_to_parent([bundles.program("fakeroot", "faked-sysv"), "--foreground"])
    libraries = bundles.folder("fakeroot") / HOST.libraries / "libfakeroot"

    def faked(package: str, name: str) -> Program:
        *loader, search = (program := bundles.program(package, name)).loader
        preload = (f"{search}:{libraries}", "--preload", "libfakeroot-sysv.so")
        return program._replace(loader=(*loader, *preload))

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        assert daemon.stdout
        try:
            key = daemon.stdout.readline().partition(":")[0]
            yield faked, {"FAKEROOTKEY": key, "FAKEROOTDONTTRYCHOWN": "1", "LC_ALL": "C.UTF-8"}
        finally:
            daemon.terminate()


def _make_room(disk: Path, space: ext4.Space, size: int | None) -> None:
    if size is not None and size < space.size:
        raise BuildError(f"the ext4 has {space.size >> 20}M, and is never shrunk")
    if space.inodes < _INODES:
        raise BuildError(f"the ext4 has {space.inodes} free inodes, and keelvm needs {_INODES}")
    tools.run([programs.find("e2fsck"), "-fp", disk], fine=(0, 1))  # Also replays a journal.
    size = size or space.size + (_ROOM_FOR_RUNTIME if space.free < _ROOM_FOR_RUNTIME else 0)
    if size > space.size:
        os.truncate(disk, size)
        tools.run([programs.find("resize2fs"), disk])


def _into_ext4(scratch: Path, disk: Path, arch: Arch) -> None:
    top = _list(disk, "/")
    requests = [f"mkdir {name}" for name in (*_MOUNT_POINTS, "sbin") if name not in top]
    if runtime.NAME in top:
        if runtime.MARK not in _list(disk, runtime.FOLDER):
            raise BuildError(_NOT_OURS)
        requests += _removals(disk, runtime.FOLDER)
    # To a name that needs no quoting.
    shutil.copytree(runtime.folder(arch), scratch / runtime.NAME)
    for folder, _, names in os.walk(scratch / runtime.NAME):
        path = os.path.relpath(folder, scratch)
        requests += ["cd /", f"mkdir {path}", f"cd {path}"]
        requests += [f"write {path}/{name} {name}" for name in names]
    (scratch / "init").write_bytes(runtime.LAUNCHER)
    (scratch / "init").chmod(0o755)
    folder, name = os.path.split(INIT)
    requests.append(f"cd {folder}/.")  # With the dot, a symlink is followed.
    requests += [f"rm {name}"] if name in _list(disk, f"{folder}/.") else []
    ext4.change(disk, [*requests, f"write init {name}"], scratch)
    tools.run(
        [programs.find("e2fsck"), "-fp", disk], fine=(0, 1)
    )  # debugfs keeps no quotas or folder indexes.


def _list(disk: Path, folder: str) -> dict[str, bool]:
    """Each name, and whether it is a folder's."""
    rows = re.findall(
        rb"^/[1-9]\d*/(\d+)/\d+/\d+/([^/]+)/", ext4.query(disk, f"ls -p {folder}"), re.M
    )
    return {
        os.fsdecode(name): mode[:2] == b"04" for mode, name in rows if name not in (b".", b"..")
    }


def _removals(disk: Path, folder: str) -> Iterator[str]:
    for name, is_folder in _list(disk, folder).items():
        if not _OUR_NAME.fullmatch(name):  # It would be read as part of a command.
            raise BuildError(_NOT_OURS)
        yield from _removals(disk, f"{folder}/{name}") if is_folder else [f"rm {folder}/{name}"]
    yield f"rmdir {folder}"
