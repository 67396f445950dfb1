"""Pulling a registry's image into the store. A layer that is there is not downloaded again.

The callers are within `store.using`.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from .. import cache, results
from ..architectures import Arch
from ..host.tools import BuildError
from . import archives, layers, manifests, references, skopeo, stacking, tags
from .manifests import Manifest

_AT_ONCE = 3  # Layers being converted.
_IMAGE, _LAYER = "pulled image", "pulled layer"


class Repository(Protocol):
    def manifest(self, version: str) -> bytes:
        """The manifest or the index that a tag or a digest names."""

    def download(self, digest: str, manifest: Manifest, known: Collection[str], into: Path) -> Path:
        """Get that manifest's config, and its layers but for the `known`, and check them.

        Returns their folder. That is the empty `into`, or one inside it.
        """


def image(reference: str, pull: tags.Pull | None, arch: Arch, *, is_public: bool = False) -> str:
    """Its digest in the store.

    With `is_public`, a stranger has named it. Then it is pulled as `public` says, and no image or
    layer counts that came with credentials, since knowing a digest must not be enough to get one.
    """
    name, version = references.split(reference)

    def find(digest: str) -> str | None:
        return results.find(_IMAGE, [digest, arch.name, is_public])

    def fetch() -> tuple[str, str]:
        from . import public  # It would slow every start.

        repository = public.Repository(name) if is_public else skopeo.Repository(name)
        digest = manifests.digest_of(data := _manifest(repository, version))
        title, inputs = reference.removeprefix("docker://"), [digest, arch.name, is_public]
        return digest, results.made(
            _IMAGE, inputs, lambda: _pull(repository, data, arch, title, is_public=is_public)
        )

    if ":" not in version:
        return tags.follow(reference, arch, pull, find, fetch, is_public=is_public)
    if not (found := find(version)) and pull == "never":
        raise tags.never_pulled(reference)
    return found or fetch()[1]


def every(arch: Arch) -> list[tuple[tags.Tag, str]]:
    """Each tag whose image is in the store, with its digest there."""
    found = [
        (tag, results.find(_IMAGE, [tag.digest, arch.name, tag.is_public], is_use=False))
        for tag in tags.known(arch)
    ]
    return [(tag, digest) for tag, digest in found if digest]


def _manifest(repository: Repository, version: str) -> bytes:
    data = repository.manifest(version)
    if ":" in version and manifests.digest_of(data) != version:
        raise BuildError(
            f"the registry has sent a manifest that does not fit its digest, {version}"
        )
    return data


def _pull(repository: Repository, data: bytes, arch: Arch, title: str, *, is_public: bool) -> str:
    if own := manifests.choose(data, arch):
        data = _manifest(repository, own)
    manifest = manifests.decode(data, Manifest)
    names = [layer.file_name for layer in manifest.layers]
    stored: dict[str, str] = {}

    def find(name: str) -> str | None:
        ways = [True] if is_public else [False, True]
        return next(filter(None, (results.find(_LAYER, [name, way]) for way in ways)), None)

    def convert(name: str) -> str:
        layer_title = f"layer {names.index(name) + 1} of {len(names)}"
        with ExitStack() as resources:
            tar = archives.open_tar(blobs / name, layer_title, resources, verified=True)
            digest = layers.add(archives.Archive(tar), layer_title)
        results.keep(_LAYER, [name, is_public], [digest])
        return digest

    with ExitStack() as held, cache.scratch() as scratch:
        for name in sorted(set(names)):
            with ExitStack() as lock:  # Another pull may be getting the same layer right now.
                lock.enter_context(results.making(_LAYER, [name]))
                if digest := find(name):
                    stored[name] = digest
                else:
                    held.push(lock.pop_all())
        cache.log.info("pulling %s", title)
        known = stored.keys() - {manifest.config.file_name}
        blobs = repository.download(manifests.digest_of(data), manifest, known, scratch)
        with open(blobs / manifest.config.file_name, "rb") as file:
            settings = manifests.settings(file.read(manifests.MAX_SIZE), arch)
        missing = [name for name in dict.fromkeys(names) if name not in stored]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            stored.update(zip(missing, threads.map(convert, missing), strict=True))
    return stacking.make_image([stored[name] for name in names], settings, arch, title)
