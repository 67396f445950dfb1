"""Saved machines: snapshots, and the `paused` folder of a sandbox, which has just the memory."""

import errno
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from msgspec import structs

from keelvm_build.host import locks, sparse
from keelvm_build.host.files import atomic_remove, sync

from .. import linux
from ..errors import BootError, NoSuchSnapshot, SandboxError, cannot_restore
from ..vmm import layers
from ..vmm.machine import MEMORY, STATE, Machine
from . import check_name, records, subfolder
from .folders import CA, SAVED, Folder
from .records import Config, SavedMachine

# What an export leaves out: the image, or each read-only file that its host can hand out.
LeftOut = Literal["image", "stored"]

_DRAFT = ".draft-"


def path_of(name: str) -> Path:
    return subfolder("snapshots") / check_name(name)


def existing(name: str) -> Path:
    if not (path := path_of(name)).exists():
        raise NoSuchSnapshot(f"no snapshot is named {name!r}")
    return path


def check_free(name: str) -> None:
    if path_of(name).exists():
        raise _taken(name)


def every() -> list[Path]:
    return sorted(subfolder("snapshots").glob("[!.]*"))


def read(path: Path) -> SavedMachine:
    if not (saved := records.load(path / SAVED, SavedMachine)):
        raise SandboxError(f"{path / SAVED} is missing")
    return saved


def check_memory(path: Path, saved: SavedMachine, title: str) -> None:
    for name in (MEMORY, STATE):
        if _size(path / name) != saved.sizes.get(name):
            raise cannot_restore(title, f"{path / name} is missing or truncated")


def check_disks(path: Path, saved: SavedMachine, title: str) -> None:
    """A restored guest does not look at its disks again, and would fail much later."""
    sizes = {name: size for name, size in saved.sizes.items() if name not in (MEMORY, STATE)}
    sizes = dict.fromkeys(saved.machine.read_only_files, 0) | sizes
    try:
        sizes[layers.name_of(layers.chain(path)[0])] = saved.config.disk_size
    except BootError as error:
        raise BootError(f"{title} cannot start: {error}") from None
    for name, size in sizes.items():
        if _size(path / name) < size:
            raise BootError(f"{title} is damaged: {path / name} is missing or truncated")


def draft(folder: Folder | None = None) -> AbstractContextManager[Path]:
    """An empty folder, which goes at the end of the block unless it has been published.

    One in a sandbox's `folder` also goes with that sandbox, should its maker be killed.
    """
    return locks.held_folder(folder.path if folder else subfolder("snapshots"), _DRAFT)


def publish(draft: Path, target: Path, *, replace: bool = False) -> None:
    """Move a draft to `target`. With `replace`, a snapshot there swaps places with the draft."""
    for path in (*draft.rglob("*"), draft):
        sync(path)
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        if not replace:
            raise _taken(target.name) from None
        linux.exchange(draft, target)
    sync(target.parent)


def add(draft: Path, name: str, *, replace: bool = False) -> None:
    """Make a draft the snapshot of that name.

    After a failure the name is free if it was, and otherwise has the old snapshot or the new.
    """
    try:
        publish(draft, path_of(name), replace=replace)
    except OSError:
        if not draft.exists():
            remove(path_of(name))
        raise


def remove(path: Path) -> None:
    atomic_remove(path, subfolder("snapshots"), _DRAFT)


def drop_drafts(folder: Folder | None = None) -> None:
    """Remove those whose makers were killed."""
    locks.drop_unheld(folder.path if folder else subfolder("snapshots"), _DRAFT)


def link_fixed_files(source: Path, machine: Machine, target: Path) -> None:
    """Link the read-only files that a sandbox, its snapshots and their copies all share."""
    _link(source, machine.read_only_files, target)
    if (source / CA).exists():  # Programs that are running have read it already.
        _link(source, [CA], target)


def describe_files(
    path: Path, folder: Folder, config: Config, machine: Machine, disk: Sequence[Path] = ()
) -> SavedMachine:
    """The record for what has just been saved of a sandbox into `path`. `disk` has the layers."""
    own = [file for file in (path / MEMORY, path / STATE) if file.exists()]
    files = [*own, *(folder.path / name for name in machine.read_only_files)]
    sizes = {file.name: file.stat().st_size for file in files}
    sizes |= {layers.name_of(file): file.stat().st_size for file in disk[1:]}
    return SavedMachine(
        config=structs.replace(config, pending={}),
        machine=machine,
        sandbox=folder.name,
        created=time.time(),
        sizes=sizes,
        was_stopped=not own,
    )


def link_memory(source: Path, saved: SavedMachine, folder: Folder, *, copy: bool) -> None:
    """Make `folder` a paused copy of the snapshot. With `copy`, it shares no page of memory."""
    shutil.rmtree(folder.paused, ignore_errors=True)
    folder.paused.mkdir()
    _link(source, [STATE], folder.paused)
    (sparse.copy if copy else os.link)(source / MEMORY, folder.paused / MEMORY)
    # Its disk is its own from now on, and a prune may merge the layers.
    sizes = {name: size for name, size in saved.sizes.items() if "/" not in name}
    records.save(folder.paused / SAVED, structs.replace(saved, sizes=sizes, forked=True))


def keep_paused(folder: Folder) -> None:
    """A sandbox that has paused itself when idle is no longer woken by a call."""
    with folder.locked():
        if folder.waking():
            saved = structs.replace(read(folder.paused), wakes=None)
            records.save(folder.paused / SAVED, saved, durable=True)


def space_used(path: Path) -> int:
    """Read-only disks are not counted, since they are shared."""
    files = [path / name for name in (MEMORY, STATE) if (path / name).exists()]
    return sum(file.stat().st_blocks * 512 for file in files) + layers.space_used(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else -1


def _taken(name: str) -> SandboxError:
    return SandboxError(f"there is a snapshot named {name!r} already")


def _link(source: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).unlink(missing_ok=True)
        os.link(source / name, target / name)
