"""From any source to a tree, and from a tree to an image in one file."""

import errno
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from harness_loader import image
from harness_loader.image import Defaults

from .. import cache, debian, disks, store
from ..architectures import HOST, Arch
from ..host.files import atomic_write
from ..host.tools import BuildError
from . import (
    archives,
    bases,
    manifests,
    packages,
    pulling,
    references,
    roots,
    settings,
    skopeo,
    stacking,
    tags,
)
from .archives import Archive
from .bases import Base
from .tree import Tree

_FILE = "image.sqfs"
_ROOT_FOLDERS = {"bin", "etc", "usr"}
_AT_ONCE = 3  # Layers being unpacked.


class Recipe(NamedTuple):
    """What to build. `defaults` override the source's own."""

    source: str | Base = bases.MINIMAL
    packages: Sequence[str] = ()
    script: Path | None = None
    defaults: Defaults = Defaults()
    pull: tags.Pull | None = None
    arch: Arch = HOST

    @property
    def is_plain(self) -> bool:
        """Whether it takes its source as it is."""
        return not (self.packages or self.script) and self.defaults == Defaults()


def build(recipe: Recipe, target: Path) -> None:
    with (
        atomic_write(target) as draft,
        open_tree(recipe, target) as tree,
        disks.squashing(draft) as pipe,
    ):
        tree.write(pipe)


def flatten(digest: str, target: Path, arch: Arch) -> None:
    """Write an image of the store as one file, without what its upper layers have removed."""
    roots.finish(tree := Tree(), _add_stored(tree, digest), arch, "the image")
    with atomic_write(target) as draft, disks.squashing(draft) as pipe:
        tree.write(pipe)


def base_image(base: Base, arch: Arch = HOST, *, renew: bool = False) -> Path:
    def fill(into: Path) -> None:
        if base == bases.DEFAULT:
            cache.log.warning(
                "it has pip, npm and a C compiler, and takes %s, once; --image minimal is quicker",
                "up to an hour" if arch.is_foreign else "a few minutes",
            )
        build(Recipe(base, arch=arch), into / _FILE)

    return cache.entry(arch.entry(base.entry), _inputs(base), fill, renew=renew) / _FILE


def built_base_image(base: Base, arch: Arch = HOST) -> Path | None:
    folder = cache.find(arch.entry(base.entry), _inputs(base))
    return folder / _FILE if folder else None


@contextmanager
def open_tree(recipe: Recipe, target: Path) -> Iterator[Tree]:
    tree = Tree()
    with ExitStack() as resources:
        own = _fill(tree, recipe, target, resources) or _saved_defaults(tree)
        given = recipe.defaults
        defaults = Defaults(
            own.env | given.env, given.user or own.user, given.workdir or own.workdir
        )
        roots.finish(tree, defaults, recipe.arch, str(recipe.source))
        yield tree


def _inputs(base: Base) -> list[str]:
    return [debian.SUITE, *base.options, *base.last_options, *base.defaults.env.values()]


def _fill(tree: Tree, recipe: Recipe, target: Path, resources: ExitStack) -> Defaults | None:
    """Add the recipe's source to the tree. Returns its defaults, unless they are in the tree."""
    if isinstance(recipe.source, Base):
        path = resources.enter_context(cache.scratch()) / "root.tar"
        packages.install(path, recipe.source, recipe.packages, recipe.script, recipe.arch)
    elif recipe.packages or recipe.script:
        raise BuildError(
            "packages and a set-up script are for Debian's root: "
            "give no other source than minimal, default or desktop"
        )
    elif not recipe.source:
        raise BuildError("the source's name is empty")
    elif references.is_reference(recipe.source):
        resources.enter_context(store.using())
        return _add_stored(tree, pulling.image(recipe.source, recipe.pull, recipe.arch))
    elif not (path := Path(recipe.source)).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), recipe.source)
    if target.resolve().is_relative_to(path.resolve()):
        raise BuildError(f"{target} is {path} or inside it: choose another output")
    if (path / "oci-layout").exists():
        return _add_saved(tree, "oci", path, resources, recipe.arch)
    if path.is_dir():
        if "manifest.json" in (tops := set(os.listdir(path))) and not tops & _ROOT_FOLDERS:
            raise BuildError(f"{path} is an unpacked container image: give its archive instead")
        if "Dockerfile" in tops and not os.path.lexists(path / "bin/sh"):
            raise BuildError(f"{path} has a Dockerfile and no shell: use `keelvm build dockerfile`")
        archives.add_folder(tree, path)
        return None
    archive = Archive(tar := archives.open_tar(path, str(path), resources))
    tops = {os.fsdecode(entry.path.partition(b"/")[0]) for entry in archive.entries}
    for mark, transport in (("manifest.json", "docker-archive"), ("oci-layout", "oci-archive")):
        if mark in tops and not tops & _ROOT_FOLDERS:
            return _add_saved(tree, transport, Path(str(tar.name)), resources, recipe.arch)
    tree.add(archive.entries, archive)
    return recipe.source.defaults if isinstance(recipe.source, Base) else None


def _add_stored(tree: Tree, digest: str) -> Defaults:
    stacking.fill(tree, stacking.layers_of(digest))
    return settings.apply(tree, settings.read(store.path(digest)))


def _add_saved(
    tree: Tree, transport: str, path: Path, resources: ExitStack, arch: Arch
) -> Defaults:
    blobs = skopeo.unpack(transport, path, arch, resources.enter_context(cache.scratch()))
    manifest = manifests.decode((blobs / "manifest.json").read_bytes(), manifests.Manifest)
    given = manifests.settings((blobs / manifest.config.file_name).read_bytes(), arch)

    def unpack(number: int) -> Archive:
        title, layer = f"layer {number + 1} of {len(manifest.layers)}", manifest.layers[number]
        return Archive(archives.open_tar(blobs / layer.file_name, title, resources, verified=True))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for archive in threads.map(unpack, range(len(manifest.layers))):
            tree.add_layer(archive.entries, archive)
    return settings.apply(tree, given)


def _saved_defaults(tree: Tree) -> Defaults:
    """The defaults that are stored in the tree itself, as in an exported sandbox."""
    try:
        return msgspec.json.decode(tree.read(image.PATH, 1 << 20) or b"{}", type=Defaults)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"the root's /{image.PATH} is damaged: {error}") from None
