"""From any source to a tree, and from a tree to an image."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from harness_loader import image
from harness_loader.image import Defaults

from .. import architectures, cache, debian, disks
from ..architectures import HOST, Arch
from ..host import sparse
from ..host.files import atomic_write
from ..host.tools import BuildError
from . import archives, bases, containers, packages, tags
from .bases import Base
from .tree import Tree, components, file

# The first three are regular files in most roots: unsquashfs 4.5 fails to follow a symlink.
PROGRAMS = ("usr/bin/dash", "usr/bin/env", "bin/busybox", "bin/sh", "bin/bash", "sbin/init")
PULLED_IMAGE = "pulled_image"  # The name of their entries in the cache.

_FILE = "image.sqfs"
_ROOT_FOLDERS = {"bin", "etc", "usr"}


class Recipe(NamedTuple):
    """What to build. `defaults` override the source's own."""

    source: str | Base = bases.MINIMAL
    packages: Sequence[str] = ()
    script: Path | None = None
    defaults: Defaults = Defaults()
    pull: tags.Pull | None = None
    stand_ins: containers.StandIns | None = None  # For the result of a Dockerfile's build.
    arch: Arch = HOST
    is_public: bool = False  # A stranger has named the source, so it is pulled as `public` says.

    @property
    def is_plain(self) -> bool:
        """Whether it takes its source as it is."""
        return not (self.packages or self.script) and self.defaults == Defaults()


def build(recipe: Recipe, target: Path) -> None:
    source = recipe.source
    if isinstance(source, str) and recipe.is_plain and containers.is_reference(source):
        with atomic_write(target) as draft:
            sparse.copy(pulled_image(source, recipe.pull, recipe.arch), draft)
    else:
        _pack(recipe, target)


def base_image(base: Base, arch: Arch = HOST, *, renew: bool = False) -> Path:
    def fill(into: Path) -> None:
        if base == bases.DEFAULT:
            cache.log.warning(
                "it has pip, npm and a C compiler, and takes %s, once; --image minimal is quicker",
                "up to an hour" if arch.is_foreign else "a few minutes",
            )
        _pack(Recipe(base, arch=arch), into / _FILE)

    return cache.entry(arch.entry(base.entry), _inputs(base), fill, renew=renew) / _FILE


def built_base_image(base: Base, arch: Arch = HOST) -> Path | None:
    folder = cache.find(arch.entry(base.entry), _inputs(base))
    return folder / _FILE if folder else None


def pulled_image(
    reference: str, pull: tags.Pull | None = None, arch: Arch = HOST, *, is_public: bool = False
) -> Path:
    find = partial(_find_pulled, arch)

    def fetch(pinned: str) -> Path:
        def fill(into: Path) -> None:
            _pack(Recipe(f"docker://{pinned}", arch=arch, is_public=is_public), into / _FILE)

        return cache.entry(arch.entry(PULLED_IMAGE), _pulled_inputs(pinned), fill) / _FILE

    return tags.image(reference, arch, pull, find, fetch, is_public=is_public)


def pulled_images(arch: Arch = HOST) -> dict[str, Path]:
    """Those in the cache, by their tags."""
    found = {tag: _find_pulled(arch, pinned) for tag, pinned in tags.known(arch).items()}
    return {tag: path for tag, path in found.items() if path}


def _find_pulled(arch: Arch, pinned: str) -> Path | None:
    folder = cache.find(arch.entry(PULLED_IMAGE), _pulled_inputs(pinned))
    return folder / _FILE if folder else None


def _pulled_inputs(pinned: str) -> list[str]:
    """What an image is made of. A new kind of file in it takes a new entry."""
    return [pinned.rpartition("@")[2], containers.COMMANDS]


@contextmanager
def open_tree(recipe: Recipe, target: Path) -> Iterator[Tree]:
    tree = Tree()
    with ExitStack() as resources:
        own = _fill(tree, recipe, target, resources) or _saved_defaults(tree)
        if not tree.root.children:
            raise BuildError(f"{recipe.source} is empty")
        check_architecture("the root", lambda path: tree.read(path, 20), recipe.arch)
        if not tree.find("bin/sh"):
            cache.log.warning("the root has no /bin/sh, so it runs only commands given as lists")
        given = recipe.defaults
        defaults = Defaults(
            own.env | given.env, given.user or own.user, given.workdir or own.workdir
        )
        _check_user(tree, defaults.user)
        tree.make_folder(defaults.workdir or "/")
        tree.add(image.PATH, file(msgspec.json.encode(defaults)))
        yield tree


def check_architecture(title: str, read: Callable[[str], bytes], arch: Arch) -> None:
    """`read` gives at least the beginning of a file in the root."""
    path, found = _first_program(read)
    if found not in (None, arch.name):
        arch.refuse(f"/{path} in {title}", str(found))


def check_image_architecture(title: str, disk: Path, arch: Arch) -> None:
    check_architecture(title, partial(disks.read_head, disk, size=20), arch)


def image_architecture(disk: Path) -> str | None:
    return _first_program(partial(disks.read_head, disk, size=20))[1]


def _first_program(read: Callable[[str], bytes]) -> tuple[str, str | None]:
    """A root goes by the first of `PROGRAMS` that it has. One with none has no architecture."""
    found = ((path, architectures.of_elf(read(path))) for path in PROGRAMS)
    return next(((path, name) for path, name in found if name), ("", None))


def _check_user(tree: Tree, spec: str | None) -> None:
    for name, table in zip((spec or "").split(":"), ("etc/passwd", "etc/group"), strict=False):
        known = {line.partition(b":")[0] for line in tree.read(table, 16 << 20).splitlines()}
        if name not in ("", "root") and not name.isdigit() and name.encode() not in known:
            raise BuildError(f"jobs would run as {spec!r}, but /{table} has no {name!r}")


def _pack(recipe: Recipe, target: Path) -> None:
    with (
        atomic_write(target) as draft,
        open_tree(recipe, target) as tree,
        disks.squashing(draft) as pipe,
    ):
        tree.write(pipe)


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
            "give no other source than minimal or default"
        )
    elif not recipe.source:
        raise BuildError("the source's name is empty")
    elif containers.is_reference(recipe.source):
        if recipe.pull == "never":
            raise BuildError(
                f"to change {recipe.source}, the build has to download its layers, "
                "and pull is set to never"
            )
        pinned = containers.pin(recipe.source)
        return containers.add_reference(
            tree, pinned, resources, recipe.arch, is_public=recipe.is_public
        )
    elif not (path := Path(recipe.source)).exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), recipe.source)
    if target.resolve().is_relative_to(path.resolve()):
        raise BuildError(f"{target} is {path} or inside it: choose another output")
    if (path / "oci-layout").exists():
        return containers.add_saved(tree, "oci", path, resources, None, recipe.arch)
    if path.is_dir():
        if "manifest.json" in (tops := set(os.listdir(path))) and not tops & _ROOT_FOLDERS:
            raise BuildError(f"{path} is an unpacked container image: give its archive instead")
        if "Dockerfile" in tops and not os.path.lexists(path / "bin/sh"):
            raise BuildError(f"{path} has a Dockerfile and no shell: use `keelvm build dockerfile`")
        archives.add_folder(tree, path)
        return None
    tar = archives.open_tar(path, str(path), resources)
    tops = {name for info in tar for name in components(info.name)[:1]}
    for mark, transport in (("manifest.json", "docker-archive"), ("oci-layout", "oci-archive")):
        if mark in tops and not tops & _ROOT_FOLDERS:
            plain, stand_ins = Path(str(tar.name)), recipe.stand_ins
            return containers.add_saved(tree, transport, plain, resources, stand_ins, recipe.arch)
    archives.add_tar(tree, tar)
    return recipe.source.defaults if isinstance(recipe.source, Base) else None


def _saved_defaults(tree: Tree) -> Defaults:
    """The defaults that are stored in the tree itself, as in an exported sandbox."""
    try:
        return msgspec.json.decode(tree.read(image.PATH, 1 << 20) or b"{}", type=Defaults)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"the root's /{image.PATH} is damaged: {error}") from None
