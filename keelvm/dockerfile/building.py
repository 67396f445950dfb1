"""`build_image`: from a Dockerfile to a named image or a file."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from keelvm_build import accel, architectures, results, store
from keelvm_build import cache as parts
from keelvm_build.architectures import Arch
from keelvm_build.host.files import stamp
from keelvm_build.host.tools import BuildError
from keelvm_build.images import (
    archives,
    bases,
    layers,
    making,
    manifests,
    pulling,
    skopeo,
    stacking,
)
from keelvm_build.images import references as names
from vsock_rpc import GuestError
from vsock_rpc.internal import run_blocking

from ..blocking import Sandbox
from ..config.generated import VmOptions
from ..config.kinds import File
from ..config.options import to_stored
from ..errors import SandboxError
from ..home import builds, images, prune, snapshots
from ..home.folders import Folder
from ..hosts.base import Start
from ..hosts.local import LocalHost
from ..sandbox import AsyncSandbox
from ..start.privileged import MAX_HARNESSES
from ..start.resolve import named_image
from ..supervisor import client
from . import builder, references
from .context import pack, read_inside

log = logging.getLogger("keelvm")


def build_image(
    context: File = ".",
    *,
    name: str | None = None,
    output: File | None = None,
    dockerfile: File | None = None,
    target: str | None = None,
    build_args: Mapping[str, str] | None = None,
    allow: Sequence[str] = ("*",),
    registries: Sequence[str] = (),
    cache: bool = True,
    pull: Literal["always", "missing", "never"] | None = None,
    cpus: int | None = None,
    memory: int | str = "2G",
    host_proxy: bool = False,
    arch: Literal["amd64", "arm64"] | None = None,
    on_output: Callable[[bytes], object] | None = None,
) -> str:
    """Build a Dockerfile inside a VM, and return what to pass as a sandbox's `image`.

    The image gets `name`, or is written to the file `output`, or both. `dockerfile` is by default
    the one in the folder `context`. Its steps reach only what the rules in `allow` name, and
    `on_output` gets what they print. A step that fails raises `SandboxError`, with its last lines.

    A base is pulled with no credentials and from public addresses only, unless it is in one of the
    `registries`, such as "registry.example.com/team".
    """
    if name is None and output is None:
        raise SandboxError("give the image a name, or a file to write it to")
    if isinstance(registries, str):
        raise TypeError("registries takes a list, and not one item")
    name = None if name is None else images.check_name(name)
    if not (folder := Path(context)).is_dir():
        raise SandboxError(f"a build's context is a folder, and there is no folder {folder}")
    file = folder / "Dockerfile" if dockerfile is None else Path(dockerfile)
    text, arguments = read_inside(folder, file), dict(build_args or {})
    options = [*_flags(arguments, target), *([] if cache else ["--no-cache"])]
    machine: VmOptions = {"allow": allow, "memory": memory, "host_proxy": host_proxy}
    with _explained():
        guest = architectures.choose(arch)
        written = references.find(text, arguments, target, guest)
    is_emulated = guest.is_foreign or accel.kvm_problem()
    machine["cpus"] = cpus or (1 if is_emulated else min(len(os.sched_getaffinity(0)), 4))
    machine["arch"] = guest.name
    to_stored(machine)
    options += builder.redirections(written)
    if len(named := sorted(set(written.values()))) > MAX_HARNESSES:
        raise SandboxError(f"a Dockerfile may take from up to {MAX_HARNESSES} images")

    if output is not None and not Path(output).absolute().parent.is_dir():
        raise SandboxError(f"cannot write {output}: there is no such folder")
    with _explained(), parts.scratch() as work, store.user():
        with store.using():
            used = {reference: _base(reference, pull, guest, registries) for reference in named}
        with open(work / "context.tar", "w+b") as packed:
            key = _key(
                text, pack(folder, file, packed), used, _flags(arguments, target), guest.name
            )
            if not (digest := results.find("build", [key]) if cache else None):
                packed.seek(0)
                machine["harnesses"] = builder.harnesses(used)
                with _builder(folder, file, machine) as box, open(work / "saved", "wb") as saved:
                    builder.build(box, text, packed, used, guest, options, on_output or len)
                    builder.export(box, saved)
                results.keep("build", [key], digest := _stack(Path(saved.name), used, guest))
        if output is not None:
            making.flatten(digest, Path(output), guest)
        if name is not None:
            images.add(name, digest)
        prune.keep_limit()
    return name or os.path.abspath(output or "")


def _flags(arguments: Mapping[str, str], target: str | None) -> list[str]:
    for key, value in arguments.items():
        if not (re.fullmatch(r"[^=\s\0]+", key) and isinstance(value, str) and "\0" not in value):
            raise SandboxError(
                f"the build argument {key!r} needs a plain name, and text as its value"
            )
    flags = [f"--build-arg={key}={value}" for key, value in sorted(arguments.items())]
    return [*flags, *([f"--target={target}"] if target else [])]


def _base(
    reference: str,
    pull: Literal["always", "missing", "never"] | None,
    arch: Arch,
    registries: Sequence[str],
) -> str:
    """Its digest in the store. The name is a stranger's, so it is never taken for a file's."""
    if base := bases.BY_NAME.get(reference):
        return store.add(making.base_image(base, arch))
    if not names.is_reference(f"docker://{reference}"):
        raise SandboxError(
            f"the Dockerfile takes from {reference[:200]!r}, which is no image's name"
        )
    is_public = not names.is_among(reference, registries)
    pulled = partial(pulling.image, f"docker://{reference}", pull, arch, is_public=is_public)
    return named_image(reference, arch) or pulled()


@contextmanager
def _builder(folder: Path, file: Path, machine: VmOptions) -> Iterator[Sandbox]:
    """A throwaway VM, on the disk that this Dockerfile's last build left.

    Only builds of the same file in the same folder share a disk, and with it their layers.
    """
    image = making.base_image(bases.BUILDER, architectures.choose(machine["arch"]))
    key = _key(*(os.fsencode(path.resolve()) for path in (folder, file)), stamp(image))
    options = machine | VmOptions(image=image, privileged=True, cold=True)

    def start(saved: Path | None) -> Sandbox:
        return Sandbox(run_blocking(partial(_start_here, options, saved)))

    box = None
    if (saved := builds.builder(key)).exists():
        with suppress(SandboxError, OSError):  # It is damaged, or has just been replaced.
            box = start(saved)
    with box or start(None) as box:
        try:
            yield box
        except SandboxError:
            _keep(box, key)  # For the steps before the one that failed.
            raise
        _keep(box, key)


async def _start_here(options: VmOptions, saved: Path | None) -> AsyncSandbox:
    return AsyncSandbox(await LocalHost().start(Start(None, options, {}), saved))


def _keep(box: Sandbox, key: str) -> None:
    try:
        box.files.remove("/disk/context", recursive=True)
        with snapshots.draft() as draft:
            run_blocking(lambda: client.snapshot(Folder.existing(box.name), draft))
            builds.keep_builder(draft, key)
    except (SandboxError, GuestError, OSError) as error:
        log.warning("this build's layers are not cached: %s", error)


def _stack(saved: Path, used: Mapping[str, str], arch: Arch) -> str:
    blobs = skopeo.unpack("docker-archive", saved, arch, saved.parent)
    manifest = manifests.decode((blobs / "manifest.json").read_bytes(), manifests.Manifest)
    given = manifests.settings((blobs / manifest.config.file_name).read_bytes(), arch)
    found = []
    for layer in manifest.layers:
        if base := builder.stand_ins(used).get(layer.file_name):
            found += stacking.layers_of(base)
            continue
        with ExitStack() as resources:
            tar = archives.open_tar(blobs / layer.file_name, "a layer", resources, verified=True)
            found.append(layers.add(archives.Archive(tar), "a layer"))
    return stacking.make_image(found, given, arch, "the image")


def _key(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:32]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise SandboxError(str(error)) from None
