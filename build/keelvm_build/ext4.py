"""Making and changing ext4 files, without mounting them."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

from . import programs
from .host import tools
from .host.files import atomic_write
from .host.tools import Argument, BuildError, Program

LABEL = "keelvm"

# The default journal of 1 GB would fill a sparse file as it is used.
_MKE2FS = ["-q", "-t", "ext4", "-L", LABEL, "-b", "4096", "-m", "0", "-J", "size=64"]
# Debian's features, since another host's mke2fs.conf, or none, would give others.
_FEATURES = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,"
_FEATURES += "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
_MKE2FS += ["-O", _FEATURES, "-I", "256"]

_64BIT = 0x80


class Space(NamedTuple):
    size: int
    free: int
    inodes: int  # Free ones.


def space(path: Path) -> Space | None:
    """None if the file holds no ext4."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        block = os.pread(file.fileno(), 1024, 1024).ljust(1024, b"\0")
    count, _, free, inodes, _, shift = struct.unpack_from("<6I", block, 4)
    if block[56:58] != b"\x53\xef" or shift > 6:  # Two bytes alone could be any archive's.
        return None
    if block[96] & _64BIT:
        count_high, _, free_high = struct.unpack_from("<3I", block, 336)
        count, free = count | count_high << 32, free | free_high << 32
    size, needed = path.stat().st_size, count << 10 + shift
    if size < needed:
        raise BuildError(f"{path} is truncated: it has {size} of {needed} bytes")
    return Space(needed, free << 10 + shift, inodes)


def mke2fs(program: Program | None = None) -> list[Argument]:
    """The command that formats a sparse file, so that neither it nor the guest writes zeros."""
    extended = "assume_storage_prezeroed=1,nodiscard,root_owner=0:0"
    return [program or programs.find("mke2fs"), *_MKE2FS, "-E", extended]


def create(target: Path, size: int) -> None:
    with atomic_write(target) as draft:
        draft.touch()
        os.truncate(draft, size)
        tools.run([*mke2fs(), draft])


def query(disk: Path, request: str) -> bytes:
    """Empty if the path is not there."""
    return tools.run([programs.find("debugfs"), "-R", request, disk.absolute()])


def change(disk: Path, requests: list[str], cwd: Path) -> None:
    script = "\n".join(requests).encode()
    output = tools.run(
        [programs.find("debugfs"), "-w", "-f", "-", disk], feed=script, cwd=cwd, merge=True
    )
    # debugfs exits with 0 whatever has failed.
    for line in output.decode(errors="replace").splitlines()[1:]:
        if line and not line.startswith(("debugfs: ", "Allocated inode")):
            raise BuildError(f"cannot write into the ext4: {line}")
