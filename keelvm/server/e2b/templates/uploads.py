"""The archives that clients send for their COPY steps."""

import os
import shutil
import time
from collections.abc import AsyncIterable, Collection
from functools import partial
from pathlib import Path

from keelvm_build import programs
from keelvm_build.host import tools
from keelvm_build.host.files import atomic_write
from vsock_rpc.internal import in_thread

from ....tasks import threaded
from .catalog import Template

_KEPT_UNUSED = 86400  # Seconds. Another build may be about to use it.


def path_of(template: Template, files_hash: str) -> Path:
    return template.folder / f"{files_hash}.tar"


async def receive(path: Path, pieces: AsyncIterable[bytes]) -> None:
    """The file appears whole or not at all."""
    (
        folder := path.with_name(f".upload-{os.urandom(8).hex()}")
    ).mkdir()  # A draft locks its folder.
    try:
        async with threaded(atomic_write(folder / path.name)) as draft:
            with open(draft, "wb") as file:  # noqa: ASYNC230
                async for piece in pieces:
                    await in_thread(partial(file.write, piece))
        (folder / path.name).replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def unpack(template: Template, hashes: Collection[str], context: Path) -> None:
    """Unpack each upload into the folder that its hash names. bsdtar lets nothing out of that."""
    for name in hashes:
        (top := context / name).mkdir()
        path_of(template, name).touch()
        options = ["--no-same-owner", "--no-acls", "--no-fflags", "--no-xattrs"]
        tools.run([programs.find("bsdtar"), "-xpf", path_of(template, name), "-C", top, *options])
        for parent, folders, _ in os.walk(top):
            for folder in (Path(parent, folder) for folder in folders):
                if not folder.is_symlink():  # Or it could not be removed again.
                    folder.chmod(folder.stat().st_mode | 0o700)
    for path in template.folder.glob("*.tar"):
        if time.time() - path.stat().st_mtime > _KEPT_UNUSED:
            path.unlink()
