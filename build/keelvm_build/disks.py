"""Making and checking squashfs files: images and harness disks."""

import stat
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import msgspec

from harness_loader import image, manifest

from . import cache, layered, programs
from .host import tools
from .host.files import atomic_write
from .host.tools import BuildError

_SQUASHFS = ["-noappend", "-quiet", "-no-progress", "-exit-on-error", "-comp", "lz4"]
_SQUASHFS += ["-mkfs-time", "0", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0"]
_SQUASHFS += ["-mem", "128M"]  # Or it takes a quarter of the machine's.


def squashing(target: Path) -> AbstractContextManager[IO[bytes]]:
    """Makes an image of the tar that the block writes."""
    # Without the export table, an overlay on it cannot keep hard links together.
    options = ["-tar", "-exports", "-root-time", "0", *_SQUASHFS]
    return tools.feeding([programs.find("mksquashfs"), "-", target, *options])


def harness(folder: Path, target: Path) -> manifest.Manifest:
    try:
        spec = manifest.load(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise BuildError(f"{folder} is not a folder with a {manifest.FILENAME} in it") from None
    if target.resolve().is_relative_to(folder.resolve()):
        raise BuildError(f"{target} is inside {folder}, so each build would pack the one before")
    # Fixed owners and times, so that the same content builds to the same bytes.
    options = ["-all-root", "-all-time", "0", "-no-xattrs", *_SQUASHFS]
    with atomic_write(target) as draft:
        tools.run([programs.find("mksquashfs"), folder.resolve(), draft, *options])
    return spec


def check_squashfs(path: Path, what: str) -> None:
    if path.is_dir():
        raise BuildError(f"{path} is a folder, and {what} is a squashfs file: see `keelvm build`")
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a FIFO would wait for a writer.
        raise BuildError(f"{path} is not a regular file, so it cannot be {what}")
    with open(path, "rb") as file:
        head = file.read(48).ljust(48, b"\0")
    if head[:4] != b"hsqs":
        raise BuildError(
            f"{path} is not a squashfs file, so it cannot be {what}: see `keelvm build`"
        )
    size, needed = path.stat().st_size, int.from_bytes(head[40:48], "little")
    if size < needed:
        raise BuildError(f"{path} is truncated: it has {size} of {needed} bytes")


def check_image(path: Path) -> None:
    if layered.header(path):
        return
    check_squashfs(path, "an image")
    marks = [manifest.FILENAME, image.PATH]
    found = tools.run(
        [programs.find("unsquashfs"), "-no-wildcards", "-l", path.absolute(), *marks], fine=(0, 2)
    )
    if [mark.encode() in found for mark in marks] == [True, False]:
        raise BuildError(f"{path} is a harness disk, and not an image: pass it as --harness")


def read_manifest(disk: Path) -> manifest.Manifest:
    if (header := layered.header(disk)) and manifest.FILENAME in header.files:
        return manifest.parse(header.files[manifest.FILENAME], f"{manifest.FILENAME} in {disk}")
    check_squashfs(disk, "a harness disk")
    try:
        data = tools.run(
            [
                programs.find("unsquashfs"),
                "-no-wildcards",
                "-cat",
                disk.absolute(),
                manifest.FILENAME,
            ]
        )
    except BuildError as error:
        raise BuildError(f"cannot read {manifest.FILENAME} in {disk}: {error}") from None
    return manifest.parse(data, f"{manifest.FILENAME} in {disk}")


def read_file(disk: Path, path: str) -> bytes:
    """Empty if there is no such file. Of a layered image, only those in its header can be read."""
    if header := layered.header(disk):
        return header.files.get(path, b"")
    return tools.run(
        [programs.find("unsquashfs"), "-no-wildcards", "-cat", disk.absolute(), path], fine=(0, 2)
    )


def read_head(disk: Path, path: str, size: int) -> bytes:
    """As `read_file`, but only that many bytes are unpacked, however large the file is."""
    if layered.header(disk):
        return read_file(disk, path)[:size]
    options = ["-no-wildcards", "-processors", "1", "-da", "1", "-fr", "1"]
    return tools.head([programs.find("unsquashfs"), *options, "-cat", disk.absolute(), path], size)


def manifest_text(fields: Mapping[str, object]) -> str:
    return "".join(f"{key} = {msgspec.json.encode(v).decode()}\n" for key, v in fields.items())


def made_up_harness(fields: Mapping[str, object]) -> Path:
    """A harness disk from the cache, with nothing but that manifest."""

    def build(into: Path) -> None:
        with cache.scratch() as top:
            (top / manifest.FILENAME).write_text(manifest_text(fields))
            harness(top, into / "disk")

    return cache.entry("service_disk", [manifest_text(fields)], build, quiet=True) / "disk"
