"""A snapshot as one file, with all that it needs.

It is a tar. First comes `contents.json`, with each file's size. A member `NAME@OFFSET` has a part
of a file, so holes take no room. The last, `sha256`, covers the names and bytes of all before it.

A read-only file may be left out, for a receiver that has it in its store.
"""

import errno
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from keelvm_build import layered, store
from keelvm_build.host.files import atomic_write

from ..errors import NoSuchSnapshot, SandboxError
from ..vmm import layers
from ..vmm.machine import IMAGE, MEMORY, STATE, layer_file
from . import check_name, imported, records, snapshots, without_owner
from .folders import CA, SAVED
from .records import SavedMachine
from .snapshots import LeftOut

FORMAT = 2

Member = tuple[str, bytes]

_PART = 4 << 20
_CONTENTS, _DIGEST = "contents.json", "sha256"
_FILE = re.compile(r"(layers/)?[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_MAX_FILES = 8192


class Contents(Struct):
    format: int
    name: str = ""
    sizes: dict[str, int] = {}  # Of the files that it has.
    # Of the read-only files. Those that have no size are left out.
    digests: dict[str, Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]] = {}

    @property
    def left_out(self) -> dict[str, str]:
        return {file: digest for file, digest in self.digests.items() if file not in self.sizes}


def export(name: str, target: Path, without: LeftOut | None = None) -> None:
    path = snapshots.existing(name)
    saved = snapshots.read(path)
    snapshots.check_disks(path, saved, f"snapshot {name!r}")
    digests = {file: store.digest_of(path / file) for file in saved.machine.read_only_files}
    image = [IMAGE, *map(layer_file, layered.layers(path / IMAGE))]
    left_out = {None: [], "image": image, "stored": [f for f, d in digests.items() if store.has(d)]}
    names = [str(file.relative_to(path)) for file in _files_of(path, saved)]
    sizes = {file: (path / file).stat().st_size for file in names if file not in left_out[without]}
    members = ((f"{file}@{at}", data) for file in sizes for at, data in _parts(path / file))
    with atomic_write(target) as draft:
        _write(draft, Contents(FORMAT, without_owner(name), sizes, digests), members)
        if snapshots.read(path) != saved:
            raise NoSuchSnapshot(f"snapshot {name!r} was replaced while it was exported")


def copy_without(source: Path, target: Path, digests: Container[str]) -> None:
    """Copy an exported snapshot, but for the read-only files that have those digests."""
    with _reading(source) as (contents, members):
        sizes = {f: n for f, n in contents.sizes.items() if contents.digests.get(f) not in digests}
        kept = (pair for pair in members if pair[0].partition("@")[0] in sizes)
        _write(target, structs.replace(contents, sizes=sizes), kept)


def add(source: Path, name: str | None, *, trust: bool, replace: bool = False) -> str:
    """Make it a snapshot, and return its name. After any failure the name is as it was.

    Without `trust`, the snapshot loses the options that name something of this host's.
    """
    with store.using(), snapshots.draft() as draft:
        with _reading(source) as (contents, members):
            name = check_name(name or contents.name)
            if not replace:
                snapshots.check_free(name)
            _unpack(contents, members, draft)
        imported.check_names(saved := snapshots.read(draft))
        if not contents.left_out.keys() <= set(saved.machine.read_only_files):
            raise SandboxError("the exported snapshot leaves out a file that is its own")
        for file, digest in contents.left_out.items():
            if not store.use(digest):
                raise SandboxError(
                    f"the snapshot was exported without its {file}, and this host does not have "
                    "that: pull or import the same image, or export it whole"
                )
            store.link(digest, draft / file)
        snapshots.check_disks(draft, saved, "the exported snapshot")
        digests = {file: store.digest_of(draft / file) for file in saved.machine.read_only_files}
        if contents.digests and contents.digests != digests:
            raise SandboxError("the files of the exported snapshot do not fit their digests")
        imported.check_options(saved, digests)
        imported.check_layers(draft, saved.machine, digests)
        saved = saved if trust else imported.without_the_hosts(saved)
        records.save(draft / SAVED, structs.replace(saved, forked=False, wakes=None))
        for path in {*draft.rglob("*")} - {draft / "layers", *_files_of(draft, saved)}:
            path.unlink()
        for own, digest in reversed(digests.items()):  # So that it is kept once, layers first.
            store.link(store.adopt(draft / own, digest), draft / own)
        snapshots.add(draft, name, replace=replace)
    return name


def contents_of(source: Path) -> Contents:
    with _reading(source) as (contents, _):
        return contents


def _files_of(path: Path, saved: SavedMachine) -> list[Path]:
    optional = [path / name for name in (*(MEMORY, STATE) * saved.has_memory, CA)]
    fixed = [path / name for name in (SAVED, *saved.machine.read_only_files)]
    return [*fixed, *layers.chain(path), *filter(Path.exists, optional)]


def _write(target: Path, contents: Contents, members: Iterable[Member]) -> None:
    digest = hashlib.sha256()
    target.touch(0o600)  # It has the guest's memory, and its CA's key.
    with tarfile.open(target, "w") as tar:

        def add(member: str, data: bytes) -> None:
            digest.update(member.encode() + b"\0")
            digest.update(data)
            (info := tarfile.TarInfo(member)).size = len(data)
            tar.addfile(info, io.BytesIO(data))

        for member, data in chain([(_CONTENTS, msgspec.json.encode(contents))], members):
            add(member, data)
        add(_DIGEST, digest.hexdigest().encode())


@contextmanager
def _reading(source: Path) -> Iterator[tuple[Contents, Iterator[Member]]]:
    """The members end with an error, unless they were all there and are as they were written."""
    try:
        with tarfile.open(source, "r|*") as tar:
            members = _members(tar)
            yield _contents(*next(members, ("", b""))), members
    except (tarfile.TarError, EOFError, ValueError, KeyError) as error:
        raise SandboxError(f"the file is not a whole exported snapshot: {error}") from None


def _members(tar: tarfile.TarFile) -> Iterator[Member]:
    digest = hashlib.sha256()
    for info in tar:
        if not (info.isreg() and info.size <= _PART and (content := tar.extractfile(info))):
            raise ValueError(f"it has {info.name[:100]!r}")
        data = content.read()
        if info.name == _DIGEST:
            if data != digest.hexdigest().encode():
                raise ValueError("its checksum is wrong")
            return
        yield info.name, data
        digest.update(info.name.encode() + b"\0")
        digest.update(data)
    raise ValueError("it is truncated")


def _contents(member: str, data: bytes) -> Contents:
    if member != _CONTENTS:
        raise ValueError(f"it does not begin with {_CONTENTS}")
    if (contents := msgspec.json.decode(data, type=Contents)).format > FORMAT:
        raise SandboxError(
            f"the file has format {contents.format}, from a newer keelvm: upgrade it"
        )
    names = contents.sizes.keys() | contents.digests.keys()
    if len(names) > _MAX_FILES or not all(map(_FILE.fullmatch, names)):
        raise ValueError("its list of files is wrong")
    return contents


def _unpack(contents: Contents, members: Iterable[Member], draft: Path) -> None:
    for file, size in contents.sizes.items():
        (draft / file).parent.mkdir(exist_ok=True)
        (draft / file).touch(0o600)
        os.truncate(draft / file, size)
    for member, data in members:
        file, _, offset = member.partition("@")
        if not 0 <= int(offset) <= contents.sizes[file] - len(data):
            raise ValueError(f"{file} is larger than it says")
        with open(draft / file, "r+b") as out:
            out.seek(int(offset))
            out.write(data)


def _parts(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        fd, offset = file.fileno(), 0
        while True:
            try:
                offset = os.lseek(fd, offset, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # Only a hole is left.
                    return
                raise
            data = os.pread(fd, min(os.lseek(fd, offset, os.SEEK_HOLE) - offset, _PART), offset)
            yield offset, data
            offset += len(data)
