"""The persistent disk of a sandbox or a snapshot: one raw file, or layers that others share.

`layers/` has the raw file at the bottom, `0.raw`, and qcow2 files that each hold what changed over
the one that its header names. The highest number is the top. A folder with no qcow2 file has its
disk in `vda.ext4`.

Invariants:
- Only a sandbox's top is written. The layers below it are shared by hard links, so the filesystem
  frees each one when its last user has gone.
- All layers of a disk have the same size.
- After every step, the top shows the whole disk. What a killed process leaves beside it is garbage.
"""

import errno
import os
import re
import shutil
import struct
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

from keelvm_build import programs
from keelvm_build.host import sparse, tools
from keelvm_build.host.files import atomic_remove, sync

from ..errors import BootError
from .machine import ROOT_DISK

MAX_DEPTH = 16  # A read may have to ask each layer.

_ONLY_LEAKS = 3  # From `qemu-img check`, as after a kill.
_SPARE = 256 << 20
_FOLDER = "layers"
_BOTTOM = "0.raw"
_DRAFT = ".disk.draft0"
_NAME = re.compile(r"0\.raw|[1-9][0-9]*\.qcow2")
# The magic number and the version, where the name of the layer below is and its length, the disk's
# size, its encryption, the features that a reader must know, and where the extensions begin.
_HEADER = struct.Struct(">8sQI4xQI36xQ20xI")
_EXTENSION = struct.Struct(">II")  # Its type and length.
_FORMAT_BELOW, _FEATURE_NAMES = 0xE2792ACA, 0x6803F857
_OUR_FEATURES = 0b10011  # Subclusters, and the marks for dirty and corrupt.
# With subclusters, a write of one block does not copy a whole cluster up from below.
_LAYOUT = "cluster_size=128k,extended_l2=on"
# For a top that others are merged into. QEMU 7.2 aborts if it does that to one with subclusters.
_LAST_LAYOUT = "cluster_size=64k"


def top(folder: Path) -> Path:
    found = (path for path in (folder / _FOLDER).glob("*.qcow2") if _NAME.fullmatch(path.name))
    return max(found, key=_number, default=folder / ROOT_DISK)


def format_of(layer: Path) -> str:
    """QEMU must never guess it, since a guest can write a qcow2 header into a raw file."""
    return "qcow2" if layer.suffix == ".qcow2" else "raw"


def chain(folder: Path) -> list[Path]:
    """The disk's files from the bottom up. Raises `BootError` if the chain is broken."""
    found, sizes = [top(folder)], set()
    try:
        while format_of(found[0]) == "qcow2":
            below, size = _read_header(found[0])
            found.insert(0, below)
            sizes.add(size)
        if sizes and sizes != {found[0].stat().st_size}:
            raise ValueError
    except (FileNotFoundError, ValueError, struct.error):
        raise BootError(
            f"the disk is damaged: {found[0]} is missing or truncated, or is no layer of keelvm's"
        ) from None
    return found


def check(files: Sequence[Path]) -> None:
    """Raise `BootError` for a layer that has lost its end, which would read as zeros."""
    for file in files[1:]:
        try:
            _qemu_img("check", "-q", "-f", "qcow2", file, fine=(0, _ONLY_LEAKS))
        except tools.BuildError as error:
            raise BootError(f"the disk is damaged: {file}: {str(error)[:500]}") from None


def name_of(layer: Path) -> str:
    """Its path within the folder of its sandbox or snapshot."""
    return layer.name if layer.name == ROOT_DISK else f"{_FOLDER}/{layer.name}"


def space_used(folder: Path) -> int:
    """Shared layers are counted in full."""
    used = 0
    for file in list((folder / _FOLDER).glob("*")) or [folder / ROOT_DISK]:
        with suppress(FileNotFoundError):
            used += file.stat().st_blocks * 512
    return used


def add_top(folder: Path) -> Path:
    """Put an empty layer on the disk. While it stays empty, the one below may still be written."""
    files = chain(folder)
    below = files[-1]
    if below.name == ROOT_DISK:
        shutil.rmtree(folder / _FOLDER, ignore_errors=True)
        (folder / _FOLDER).mkdir()
        os.link(below, below := folder / _FOLDER / _BOTTOM)
        sync(below.parent)
        sync(folder)
    new, draft = below.with_name(f"{_number(below) + 1}.qcow2"), folder / _DRAFT
    size = str(files[0].stat().st_size)
    layout = _LAYOUT if len(files) + 1 < MAX_DEPTH else _LAST_LAYOUT
    try:
        _qemu_img("create", "-f", "qcow2", "-o", layout, *_resting_on(below), draft, size)
        sync(draft)
        draft.rename(new)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync(new.parent)
    return new


def link(files: Sequence[Path], target: Path) -> None:
    """Give `target` the disk that these layers make up. Nothing may write to them afterwards."""
    if len(files) == 1:
        os.link(files[0], target / ROOT_DISK)
        return
    (target / _FOLDER).mkdir()
    for file in files:
        os.link(file, target / _FOLDER / file.name)


def copy(source: Path, target: Path) -> None:
    """Write the disk of the folder `source` as the raw file `target`."""
    if len(files := chain(source)) == 1:
        sparse.copy(files[0], target)
    else:
        check(files)
        _qemu_img("convert", "-f", "qcow2", "-O", "raw", files[-1], target)


def flatten(folder: Path) -> None:
    """Turn a disk that no VM has open into one raw file of its own."""
    if len(chain(folder)) > 1:
        try:
            copy(folder, folder / _DRAFT)
            _replace_layers(folder, folder / _DRAFT)
        finally:
            (folder / _DRAFT).unlink(missing_ok=True)


def base_for_merge(folder: Path) -> Path | None:
    """The highest layer to keep when those above it are merged. None while another still fits.

    A layer far larger than all above it stays, so the same data is not copied again and again.
    """
    if len(files := chain(folder)) < MAX_DEPTH:
        return None
    sizes = [file.stat().st_blocks for file in files]
    base = len(files) - 3
    while base and sizes[base] <= 2 * sum(sizes[base + 1 :]):
        base -= 1
    return files[base]


def merge_unshared(folder: Path) -> None:
    """Make one layer of those that only this disk has. No VM may have it open."""
    if len(files := chain(folder)) == 1:
        return
    shared = max((n + 1 for n, file in enumerate(files) if file.stat().st_nlink > 1), default=0)
    if len(files) - shared < 2:
        return
    lowest, highest = files[shared], files[-1]
    needed = sum(file.stat().st_blocks * 512 for file in files[shared + 1 :])
    if shutil.disk_usage(folder).free < needed + _SPARE:  # The room comes back only at the end.
        raise OSError(errno.ENOSPC, f"merging its layers takes {needed >> 20} MiB for a while")
    check(files)
    _qemu_img("commit", "-f", "qcow2", "-d", "-b", lowest, highest)
    if not shared:
        _replace_layers(folder, lowest)
        return
    # Those in between are out of date without the top, so they must go before it does.
    _qemu_img("rebase", "-f", "qcow2", *_resting_on(lowest), highest)
    tidy(folder)
    sync(highest.parent)
    highest.unlink()
    sync(highest.parent)


def tidy(folder: Path) -> None:
    """Remove the files that are no longer part of the disk."""
    if not (used := chain(folder))[-1].exists():
        return  # What is left of a damaged disk may be worth much.
    for path in {folder / ROOT_DISK, *(folder / _FOLDER).glob("*")} - set(used):
        path.unlink(missing_ok=True)
    for left in folder.glob(f".{_FOLDER}-*"):
        shutil.rmtree(left)


def _replace_layers(folder: Path, whole: Path) -> None:
    """`whole` is a raw file with all of the disk."""
    sync(whole)
    (folder / ROOT_DISK).unlink(missing_ok=True)
    os.link(whole, folder / ROOT_DISK)
    sync(folder)
    atomic_remove(folder / _FOLDER, folder, f".{_FOLDER}-")


def _read_header(layer: Path) -> tuple[Path, int]:
    """The layer below it, and the size of the disk.

    Raises `ValueError` unless QEMU would open that layer in our format for it, and no other file.
    """
    with open(layer, "rb") as file:
        head = file.read(4096)
    magic, name_at, length, size, encryption, features, at = _HEADER.unpack_from(head)
    name = head[name_at : name_at + length].decode()
    if magic != b"QFI\xfb\0\0\0\3" or encryption or features & ~_OUR_FEATURES:
        raise ValueError
    if len(name) != length or not _NAME.fullmatch(name) or _number(Path(name)) >= _number(layer):
        raise ValueError
    extensions = []
    while (found := _EXTENSION.unpack_from(head[:name_at], at))[0]:
        at += _EXTENSION.size
        if found[0] != _FEATURE_NAMES:
            extensions.append((found[0], head[at : at + found[1]]))
        at += -(-found[1] // 8) * 8
    if extensions != [(_FORMAT_BELOW, format_of(Path(name)).encode())]:
        raise ValueError
    return layer.with_name(name), size


def _number(layer: Path) -> int:
    return int(layer.stem)


def _resting_on(below: Path) -> list[str]:
    """The options that write its name into a header, without looking at its content."""
    return ["-u", "-b", below.name, "-F", format_of(below)]


def _qemu_img(command: str, *arguments: str | Path, fine: Container[int] = (0,)) -> None:
    # An absolute path, or QEMU would take what stands before a colon in it for a protocol.
    words = [str(word.absolute()) if isinstance(word, Path) else word for word in arguments]
    tied = programs.tied_to_parent([programs.find("qemu-img"), command, *words])
    tools.run(tied, fine=fine, title="qemu-img")
