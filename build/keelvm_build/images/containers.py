"""Container images, from archives and registries. skopeo fetches them and checks the digests."""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tarfile import TarFile

import msgspec
from msgspec import Struct, structs

from harness_loader import image
from harness_loader.image import Defaults

from .. import cache, disks, programs
from ..architectures import Arch
from ..host import tools
from ..host.tools import Argument, BuildError
from . import archives, logins, public
from .tree import Tree, file

_REFERENCE = re.compile(
    r"(?P<name>(?:[\w.-]+(?::\d+)?/|\[::1\](?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
LIKE_A_FILE = re.compile(r"^[./~]|\.(sqfs|squashfs|ext4|img|tar|tgz|gz|xz|zst)$")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
# skopeo waits out a 429 for minutes, and says so only in its debug log.
_WAITING = re.compile(rb"Too many requests to \S+/manifests/\S+ sleeping for ([\d.]+)")
COMMANDS = ".keelvm/commands.json"
BLOBS = "blobs"  # In the cache: the layers that have been pulled.
_AT_ONCE = 3  # Layers being unpacked.
_MAX_WAIT = 3.0  # For a limit on bursts, its first wait of 2 s is enough.
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")

# Images of ours, by the digests of the bottom layers that stand for them.
StandIns = Mapping[str, Path]


class _Blob(Struct):
    digest: str

    @property
    def file_name(self) -> str:
        return self.digest.rpartition(":")[2].replace("/", "")


class _Index(Struct):
    manifests: list[_Blob]


class _Manifest(Struct):
    config: _Blob
    layers: list[_Blob]


class Check(Struct, omit_defaults=True):
    Test: list[str] | None = None
    Interval: int = 0  # Nanoseconds, as the next two. 0 is Docker's default.
    Timeout: int = 0
    StartPeriod: int = 0
    Retries: int = 0


class Settings(Struct, omit_defaults=True):
    """A container image's. The last three become its `Defaults`, and the rest is at COMMANDS."""

    Entrypoint: list[str] | None = None
    Cmd: list[str] | None = None
    Healthcheck: Check | None = None
    Shell: list[str] | None = None
    OnBuild: list[str] | None = None
    Env: list[str] | None = None
    User: str | None = None
    WorkingDir: str | None = None


class _Config(Struct):
    architecture: str = "amd64"
    os: str = "linux"
    config: Settings | None = None


def is_reference(source: str) -> bool:
    """Whether to pull `source`. Not if it exists as a file, or looks like a mistyped file name."""
    if source.startswith("docker://"):
        return bool(_REFERENCE.fullmatch(source.removeprefix("docker://")))
    plausible = _REFERENCE.fullmatch(source) and not LIKE_A_FILE.search(source)
    return bool(plausible) and not Path(source).exists()


def pin(reference: str, *, is_public: bool = False) -> str:
    """Resolve to NAME@DIGEST. For a tag, this asks the registry."""
    reference = reference.removeprefix("docker://")
    parts = _REFERENCE.fullmatch(reference)
    assert parts
    if is_public:  # Even for a digest: the cache may have that image from a pull with credentials.
        version = parts["digest"] or parts["tag"] or "latest"
        return f"{parts['name']}@{public.Repository(parts['name']).digest_of(version)}"
    if parts["digest"]:
        return f"{parts['name']}@{parts['digest']}"
    command = ["--command-timeout=30s", "inspect", "--raw", *_tls(reference, "")]
    with tempfile.TemporaryFile() as manifest, logins.options(reference, "") as login:
        try:
            _skopeo([*command, *login, f"docker://{reference}"], stdout=manifest.fileno())
        except BuildError as error:
            raise BuildError(f"{reference} is no file, and cannot be pulled: {error}") from None
        manifest.seek(0)
        return f"{parts['name']}@sha256:{hashlib.sha256(manifest.read()).hexdigest()}"


def add_reference(
    tree: Tree, pinned: str, resources: ExitStack, arch: Arch, *, is_public: bool
) -> Defaults:
    """A layer that another image has brought into the cache is not downloaded again."""
    blobs = cache.folder() / BLOBS
    if is_public:
        name, _, digest = pinned.partition("@")
        cache.log.info("pulling %s", name)
        own = public.Repository(name).pull(digest, arch, blobs / "sha256")
        return _add(tree, blobs / "sha256", own, resources, {}, arch)
    scratch = resources.enter_context(cache.scratch())
    options: list[Argument] = ["--preserve-digests", "--dest-shared-blob-dir", blobs]
    with logins.options(pinned, "src-") as login:
        options += [*login, *_tls(pinned, "src-")]
        _copy([*options, f"docker://{pinned}", "oci:layout"], scratch, arch)
    [manifest] = msgspec.json.decode(
        (scratch / "layout/index.json").read_bytes(), type=_Index
    ).manifests
    return _add(tree, blobs / "sha256", manifest.file_name, resources, {}, arch)


def add_saved(
    tree: Tree,
    transport: str,
    path: Path,
    resources: ExitStack,
    stand_ins: StandIns | None,
    arch: Arch,
) -> Defaults:
    # Through a link, since skopeo would end the path at a colon.
    scratch = resources.enter_context(cache.scratch())
    (scratch / "image").symlink_to(path.absolute())
    quiet = [] if stand_ins is None else ["--quiet"]  # Its layers would mean nothing to the user.
    _copy([*quiet, f"{transport}:image", "dir:blobs"], scratch, arch)
    return _add(tree, scratch / "blobs", "manifest.json", resources, stand_ins or {}, arch)


def _apply(tree: Tree, settings: Settings) -> Defaults:
    """Store an image's commands in its tree, and return its defaults for jobs."""
    commands = msgspec.json.encode(structs.replace(settings, Env=None, User=None, WorkingDir=None))
    if commands != b"{}" or tree.find(COMMANDS):
        tree.add(COMMANDS, file(commands))
    env = dict(pair.split("=", 1) for pair in settings.Env or () if "=" in pair)
    workdir = settings.WorkingDir and "/" + settings.WorkingDir.lstrip("/")
    return Defaults(env, settings.User or None, workdir or None)


def read_settings(disk: Path) -> Settings:
    """Those of one of our images, as a container image would have them."""
    try:
        defaults = msgspec.json.decode(disks.read_file(disk, image.PATH) or b"{}", type=Defaults)
        settings = msgspec.json.decode(disks.read_file(disk, COMMANDS) or b"{}", type=Settings)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"the image's settings in /.keelvm are damaged: {error}") from None
    env = [f"{name}={value}" for name, value in defaults.env.items()]
    return structs.replace(settings, Env=env, User=defaults.user, WorkingDir=defaults.workdir)


def read_user(disk: Path) -> tuple[int, int]:
    """The uid and the gid that an image's jobs have by default. Root's if it does not say."""
    if not (user := (read_settings(disk).User or "").partition(":")[0]):
        return 0, 0
    for line in disks.read_file(disk, "etc/passwd").decode(errors="replace").splitlines():
        name, _, uid, gid, *_ = [*line.split(":"), "", "", ""]
        if user in (name, uid) and uid.isdecimal() and gid.isdecimal():
            return int(uid), int(gid)
    return int(user) if user.isdecimal() else 0, 0


def _copy(arguments: Sequence[Argument], scratch: Path, arch: Arch) -> None:
    options: list[Argument] = [f"--override-arch={arch.name}", "--tmpdir", scratch]
    _skopeo([*options, "copy", "--retry-times=3", *arguments], cwd=scratch, stdout=2)


def _skopeo(arguments: Sequence[Argument], *, stdout: int, cwd: Path | None = None) -> None:
    import certifi  # It would slow every start.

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

    command: list[Argument] = [programs.find("skopeo"), "--debug", "--override-os=linux"]
    if not any(Path(path).expanduser().exists() for path in _POLICIES):
        command.append("--insecure-policy")  # As Docker: digests are checked, and no signature.
    # Go reads this file and the system's folders, so it adds to a host that may have no roots.
    roots = {"SSL_CERT_FILE": os.environ.get("SSL_CERT_FILE") or certifi.where()}
    tools.watch([*command, *arguments], keep, stdout=stdout, cwd=cwd, env=roots)


def _tls(reference: str, prefix: str) -> list[str]:
    """As with docker, a registry on loopback may speak plain HTTP."""
    return [f"--{prefix}tls-verify=false"] if _LOOPBACK.match(reference) else []


def _add(
    tree: Tree,
    blobs: Path,
    manifest_name: str,
    resources: ExitStack,
    stand_ins: StandIns,
    arch: Arch,
) -> Defaults:
    try:
        manifest = msgspec.json.decode((blobs / manifest_name).read_bytes(), type=_Manifest)
        config = msgspec.json.decode((blobs / manifest.config.file_name).read_bytes(), type=_Config)
    except ValueError as error:
        raise BuildError(f"the image's manifest cannot be read: {error}") from None
    if config.os != "linux":
        raise BuildError(f"the image is for {config.os}, not for linux")
    if config.architecture != arch.name:
        arch.refuse("the image", config.architecture)
    layers = list(enumerate(manifest.layers, 1))
    if layers and (disk := stand_ins.get(manifest.layers[0].file_name)):
        archives.add_squashfs(tree, disk, resources)
        del layers[0]

    def unpack(numbered: tuple[int, _Blob]) -> TarFile:
        title = f"layer {numbered[0]} of {len(manifest.layers)}"
        return archives.open_tar(blobs / numbered[1].file_name, title, resources, verified=True)

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for tar in threads.map(unpack, layers):
            archives.add_layer(tree, tar)
    try:
        return _apply(tree, config.config or Settings())
    except ValueError as error:
        raise BuildError(f"the image's manifest cannot be read: {error}") from None
