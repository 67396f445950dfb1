"""Making layered images of the layers in the store. All are given by their digests there."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from harness_loader import image, manifest

from .. import disks, layered, results, store
from ..architectures import Arch
from ..host.tools import BuildError
from . import archives, layers, roots, settings, squashfs
from .layers import Layer
from .settings import Settings
from .tree import Tree

# How much of each file that the host reads is copied into the header.
_COPIED = dict.fromkeys(roots.PROGRAMS, roots.PROGRAM_HEAD)
_COPIED |= dict.fromkeys((image.PATH, settings.COMMANDS, manifest.FILENAME), 1 << 19)
_COPIED[settings.USERS] = 1 << 20


def make_image(digests: Sequence[str], given: Settings, arch: Arch, title: str) -> str:
    """`title` names it in errors."""
    stack = fill(tree := Tree(), digests)
    roots.finish(tree, settings.apply(tree, given), arch, title)
    return _write(tree, stack)


def make_harness(digests: Sequence[str]) -> tuple[str, str]:
    """A harness disk that has those layers as a folder. Returns it, and that folder in a guest."""
    name = "layers-" + hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]
    fields = {"name": name, "mount": f"/opt/{name}"}

    def make() -> str:
        stack = fill(inner := Tree(), digests)
        (tree := Tree()).top[b"root"] = inner.root
        tree.add_file(manifest.FILENAME, disks.manifest_text(fields).encode())
        return _write(tree, stack)

    return results.made("harness", [digests], make), f"/opt/{name}/root"


def layers_of(digest: str) -> list[str]:
    """An image's layers from the bottom up. One that is a plain squashfs is converted, once."""
    if header := layered.header(store.path(digest)):
        return [layer for layer, _ in header.layers]

    def convert() -> str:
        with ExitStack() as resources:
            tar = archives.open_squashfs(store.path(digest), resources)
            return layers.add(archives.Archive(tar), "the base")

    return [results.made("layer of", [digest], convert)]


def joined(digest: str) -> str:
    """The image as one file, for a VMM that cannot join its parts. The guest sees the same."""

    def join() -> str:
        with store.draft() as path:
            with open(path, "wb") as out:
                for part in layered.parts(store.path(digest)):
                    with open(store.path(part.layer or digest), "rb") as file:
                        file.seek(part.start)
                        if part.layer:
                            shutil.copyfileobj(file, out)
                        else:
                            out.write(file.read(part.size))
            return store.adopt(path)

    return results.made("joined", [digest], join) if layered.header(store.path(digest)) else digest


def joined_before(digest: str) -> str | None:
    return results.find("joined", [digest])


def fill(tree: Tree, digests: Sequence[str]) -> list[Layer]:
    if len(digests) > layered.MAX_LAYERS:
        raise BuildError(f"an image may have {layered.MAX_LAYERS} layers, and not {len(digests)}")
    opened = {digest: Layer(digest) for digest in set(digests)}
    for layer in (stack := [opened[digest] for digest in digests]):
        tree.add_layer(layer.entries, layer)
    return stack


def _write(tree: Tree, stack: Sequence[Layer]) -> str:
    files = {path: data for path, size in _COPIED.items() if (data := tree.read(path, size))}
    with store.draft() as path:
        with open(path, "wb") as out:
            layered.write_header(layered.Header([(x.digest, x.size) for x in stack], files), out)
            squashfs.write(tree, list(dict.fromkeys(stack)), out)
        return store.adopt(path)
