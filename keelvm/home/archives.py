"""A snapshot as one file, with all that it needs.

It is a tar. First comes `contents.json`, with each file's size. A member `NAME@OFFSET` has a part
of a file, so holes take no room. The last, `sha256`, covers the names and bytes of all before it.
"""

import errno
import fcntl
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from keelvm_build.host import locks
from keelvm_build.host.files import atomic_write

from ..errors import NoSuchSnapshot, SandboxError
from ..vmm import layers
from ..vmm.machine import MEMORY, STATE
from . import check_name, snapshots, store
from .folders import CA, SAVED

FORMAT = 1

_PART = 4 << 20
_CONTENTS, _DIGEST = "contents.json", "sha256"
_FILE = re.compile(r"(layers/)?[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_MAX_FILES = 64


class _Contents(Struct):
    format: int
    name: str = ""
    sizes: dict[str, int] = {}


def export(name: str, target: Path) -> None:
    path = snapshots.existing(name)
    saved = snapshots.read(path)
    snapshots.check_disks(path, saved, f"snapshot {name!r}")
    names = [SAVED, *saved.machine.read_only_files, *map(layers.name_of, layers.chain(path))]
    names += [file for file in (MEMORY, STATE, CA) if (path / file).exists()]
    contents = _Contents(FORMAT, name, {file: (path / file).stat().st_size for file in names})
    digest = hashlib.sha256()
    with atomic_write(target) as draft:
        draft.touch(0o600)  # It has the guest's memory, and its CA's key.
        with tarfile.open(draft, "w") as tar:

            def add(member: str, data: bytes) -> None:
                digest.update(member.encode() + b"\0")
                digest.update(data)
                (info := tarfile.TarInfo(member)).size = len(data)
                tar.addfile(info, io.BytesIO(data))

            add(_CONTENTS, msgspec.json.encode(contents))
            for file in names:
                for offset, data in _parts(path / file):
                    add(f"{file}@{offset}", data)
            add(_DIGEST, digest.hexdigest().encode())
        if snapshots.read(path) != saved:
            raise NoSuchSnapshot(f"snapshot {name!r} was replaced while it was exported")


def add(source: Path, name: str | None) -> str:
    """Make it a snapshot, and return its name. After any failure there is none."""
    with locks.locked(store.users_lock(), mode=fcntl.LOCK_SH), snapshots.draft() as draft:
        try:
            with tarfile.open(source, "r|*") as tar:
                name = _unpack(tar, draft, name)
        except (tarfile.TarError, EOFError, ValueError, KeyError) as error:
            raise SandboxError(f"the file is not a whole exported snapshot: {error}") from None
        saved, title = snapshots.read(draft), "the exported snapshot"
        if not all(map(_FILE.fullmatch, saved.machine.read_only_files)):
            raise SandboxError(f"{title} names a file outside of itself")
        snapshots.check_disks(draft, saved, title)
        for file in saved.machine.read_only_files:  # So that it is kept once, however many use it.
            with open(draft / file, "rb") as content:
                store.adopt(
                    draft / file, found := hashlib.file_digest(content, "sha256").hexdigest()
                )
            store.link(found, draft / file)
        snapshots.add(draft, name)
    return name


def _unpack(tar: tarfile.TarFile, draft: Path, name: str | None) -> str:
    digest, contents = hashlib.sha256(), None
    for info in tar:
        if not (info.isreg() and info.size <= _PART and (content := tar.extractfile(info))):
            raise ValueError(f"it has {info.name[:100]!r}")
        data = content.read()
        if not contents:
            contents = _begin(info.name, data, draft)
            snapshots.check_free(name := check_name(name or contents.name))
        elif info.name == _DIGEST:
            if data != digest.hexdigest().encode():
                raise ValueError("its checksum is wrong")
            return name or contents.name
        else:
            file, _, offset = info.name.partition("@")
            if not 0 <= int(offset) <= contents.sizes[file] - len(data):
                raise ValueError(f"{file} is larger than it says")
            with open(draft / file, "r+b") as out:
                out.seek(int(offset))
                out.write(data)
        digest.update(info.name.encode() + b"\0")
        digest.update(data)
    raise ValueError("it is truncated")


def _begin(member: str, data: bytes, draft: Path) -> _Contents:
    """Make its files, empty."""
    if member != _CONTENTS:
        raise ValueError(f"it does not begin with {_CONTENTS}")
    if (contents := msgspec.json.decode(data, type=_Contents)).format > FORMAT:
        raise SandboxError(
            f"the file has format {contents.format}, from a newer keelvm: upgrade it"
        )
    if len(contents.sizes) > _MAX_FILES or not all(map(_FILE.fullmatch, contents.sizes)):
        raise ValueError("its list of files is wrong")
    for file, size in contents.sizes.items():
        (draft / file).parent.mkdir(exist_ok=True)
        (draft / file).touch(0o600)
        os.truncate(draft / file, size)
    return contents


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
