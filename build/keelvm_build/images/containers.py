"""Container images, from archives and registries. skopeo fetches them and checks the digests."""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec import Struct

from harness_loader.image import Defaults

from .. import cache
from ..host import tools
from ..host.tools import Argument, BuildError
from . import archives
from .tree import Tree

_REFERENCE = re.compile(
    r"(?P<name>(?:[\w.-]+(?::\d+)?/|\[::1\](?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::\w[\w.-]*)?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_LIKE_A_FILE = re.compile(r"^[./~]|\.(sqfs|squashfs|ext4|img|tar|tgz|gz|xz|zst)$")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
# skopeo waits out a 429 for minutes, and says so only in its debug log.
_WAITING = re.compile(rb"Too many requests to \S+/manifests/\S+ sleeping for ([\d.]+)")
_MAX_WAIT = 3.0  # For a limit on bursts, its first wait of 2 s is enough.
_SKOPEO = ["skopeo", "--debug", "--override-os=linux", "--override-arch=amd64"]


class _Blob(Struct):
    digest: str


class _Manifest(Struct):
    config: _Blob
    layers: list[_Blob]


class _Settings(Struct):
    Env: list[str] | None = None
    User: str | None = None
    WorkingDir: str | None = None


class _Config(Struct):
    architecture: str = "amd64"
    os: str = "linux"
    config: _Settings | None = None


def is_reference(source: str) -> bool:
    """Whether to pull `source`. Not if it exists as a file, or looks like a mistyped file name."""
    if source.startswith("docker://"):
        return bool(_REFERENCE.fullmatch(source.removeprefix("docker://")))
    plausible = _REFERENCE.fullmatch(source) and not _LIKE_A_FILE.search(source)
    return bool(plausible) and not Path(source).exists()


def pin(reference: str) -> str:
    """Resolve to NAME@DIGEST. For a tag, this asks the registry."""
    reference = reference.removeprefix("docker://")
    parts = _REFERENCE.fullmatch(reference)
    assert parts
    if parts["digest"]:
        return f"{parts['name']}@{parts['digest']}"
    command = ["--command-timeout=30s", "inspect", "--raw", *_tls(reference, "")]
    with tempfile.TemporaryFile() as manifest:
        try:
            _skopeo([*command, f"docker://{reference}"], stdout=manifest.fileno())
        except BuildError as error:
            raise BuildError(f"{reference} is no file, and cannot be pulled: {error}") from None
        manifest.seek(0)
        return f"{parts['name']}@sha256:{hashlib.sha256(manifest.read()).hexdigest()}"


def add_reference(tree: Tree, pinned: str, resources: ExitStack) -> Defaults:
    return _add(tree, [*_tls(pinned, "src-"), f"docker://{pinned}"], resources)


def add_saved(tree: Tree, transport: str, path: Path, resources: ExitStack) -> Defaults:
    # Through a link, since skopeo would end the path at a colon.
    scratch = resources.enter_context(cache.scratch())
    (scratch / "image").symlink_to(path.absolute())
    return _add(tree, [f"{transport}:image"], resources, scratch)


def _skopeo(arguments: Sequence[Argument], *, stdout: int, cwd: Path | None = None) -> None:
    waited = 0.0

    def keep(line: bytes) -> bool:
        nonlocal waited
        if waiting := _WAITING.search(line):
            waited += float(waiting[1])
        if waited > _MAX_WAIT:
            raise BuildError(
                "the registry's rate limit is reached (429 Too Many Requests): "
                "try later, or raise the limit with `skopeo login`"
            )
        return b"level=debug" not in line

    tools.watch([*_SKOPEO, *arguments], keep, stdout=stdout, cwd=cwd)


def _tls(reference: str, prefix: str) -> list[str]:
    """As with docker, a registry on loopback may speak plain HTTP."""
    return [f"--{prefix}tls-verify=false"] if _LOOPBACK.match(reference) else []


def _add(tree: Tree, source: list[str], resources: ExitStack, cwd: Path | None = None) -> Defaults:
    scratch = resources.enter_context(cache.scratch())
    blobs = scratch / "blobs"
    command: list[Argument] = ["--tmpdir", scratch, "copy", "--retry-times=3"]
    _skopeo([*command, *source, f"dir:{blobs}"], cwd=cwd, stdout=2)

    def blob(entry: _Blob) -> Path:
        return blobs / entry.digest.rpartition(":")[2].replace("/", "")

    try:
        manifest = msgspec.json.decode((blobs / "manifest.json").read_bytes(), type=_Manifest)
        config = msgspec.json.decode(blob(manifest.config).read_bytes(), type=_Config)
        defaults = _defaults(config.config or _Settings())
    except ValueError as error:
        raise BuildError(f"the image's manifest cannot be read: {error}") from None
    if (config.os, config.architecture) != ("linux", "amd64"):
        raise BuildError(f"the image is for {config.os}/{config.architecture}, not linux/amd64")
    for number, layer in enumerate(manifest.layers, 1):
        title = f"layer {number} of {len(manifest.layers)}"
        archives.add_layer(tree, archives.open_tar(blob(layer), title, resources, verified=True))
    return defaults


def _defaults(settings: _Settings) -> Defaults:
    env = dict(pair.split("=", 1) for pair in settings.Env or () if "=" in pair)
    workdir = settings.WorkingDir and "/" + settings.WorkingDir.lstrip("/")
    return Defaults(env, settings.User or None, workdir or None)
