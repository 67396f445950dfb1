"""Driving buildah in a guest, whose answers are trusted no more than any other guest's."""

import hashlib
import io
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from keelvm_build import store
from keelvm_build.architectures import Arch
from keelvm_build.docker.disk import TRUST
from keelvm_build.images import settings, stacking
from vsock_rpc import Result

from ..blocking import Sandbox
from ..errors import SandboxError

MAX_SIZE = 64 << 30

_RUNTIME = "/run/crun-with-trust"
_ENV = {"TMPDIR": "/disk/tmp", "BUILDAH_RUNTIME": _RUNTIME}
_BUILD = ["buildah", "build", "--layers", "--format=docker", "--pull=never", "--network=host"]
_BUILD += ["--cgroup-manager=cgroupfs", "--ignorefile=/dev/null", "--iidfile=/disk/result.id"]
_BUILD += ["--force-rm", "--file=/run/Dockerfile"]
_EXPORT = 'buildah push --quiet "$(cat /disk/result.id)" docker-archive:/dev/stdout'
_STEP = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+(?:/\d+)?: .*", re.MULTILINE)
_KEPT_OUTPUT = 64 << 10
_SHOWN_LINES = 20


def harnesses(bases: Mapping[str, str]) -> list[Path]:
    """The disks for these images, which are given by their digests in the store."""
    return [
        store.path(
            stacking.make_harness(
                stacking.layers_of(digest), {"name": f"base-{n}", "mount": f"/bases/{n}"}
            )
        )
        for n, digest in enumerate(bases.values())
    ]


def redirections(written: Mapping[str, str]) -> list[str]:
    """The options for bases that are named by a digest, which no placeholder can have."""
    return [
        f"--build-context={name}=container-image://{_tag(reference)}"
        for word, reference in written.items()
        if "@" in reference
        for name in {word, reference}
    ]


def build(
    box: Sandbox,
    text: str,
    context: IO[bytes],
    bases: Mapping[str, str],
    arch: Arch,
    options: Sequence[str],
    on_output: Callable[[bytes], object],
) -> None:
    """Run the Dockerfile. The error of a step that fails has its name and its last lines."""
    layers = []
    for number, (reference, digest) in enumerate(bases.items()):
        archive, layer = _placeholder(digest, _tag(reference), arch)
        box.files.write(f"/run/bases/{number}.tar", archive)
        layers.append(layer)
    box.files.write("/run/Dockerfile", text)
    box.files.write(_RUNTIME, f"#!/bin/sh\nruntime=crun\n{TRUST.read_text()}", mode=0o755)
    prepare = Path(__file__).with_name("prepare.sh").read_text()
    _check(box.run(["sh", "-c", prepare, "sh", *layers], input=context, env=_ENV))

    recent, step = b"", ""

    def note(data: bytes) -> None:
        nonlocal recent, step
        on_output(data)
        recent += data
        step = (_STEP.findall(recent.decode(errors="replace")) or [step])[-1]
        recent = recent[-_KEPT_OUTPUT:]

    # Left to itself, buildah adds the CPU's variant to TARGETPLATFORM, which Docker does not.
    platform = f"--platform=linux/{arch.name}"
    command = ["sh", "-c", '"$@" 2>&1', "sh", *_BUILD, platform, *options, "/disk/context"]
    if box.run(command, env=_ENV, on_stdout=note, max_output=0).exit_code:
        since = recent.decode(errors="replace").rpartition(step or "\0")[2].strip().splitlines()
        lines = [line[:500] for line in since[-_SHOWN_LINES:]]
        if refused := sorted({r.host for r in box.egress_log() if r.host and not r.allowed}):
            lines.append(f"The build was refused {', '.join(refused[:10])}: see --allow.")
        raise SandboxError(
            "\n  ".join([f"the build failed at {step[:300] or 'its start'}", *lines])
        )


def export(box: Sandbox, out: IO[bytes]) -> None:
    """Write the result as `docker save` does. Its base is still a placeholder: see `stand_ins`."""

    def write(data: bytes) -> None:
        if out.tell() + out.write(data) > MAX_SIZE:
            raise SandboxError(f"the image's layers are larger than {MAX_SIZE >> 30} GiB")

    _check(box.run(["sh", "-ec", _EXPORT], env=_ENV, on_stdout=write, max_output=4096))


def stand_ins(bases: Mapping[str, str]) -> dict[str, str]:
    """Each base's file by its placeholder's layer. So a base's files never come from the guest."""
    return {_layer(digest)[1]: digest for digest in bases.values()}


def _check(done: Result[bytes]) -> None:
    if done.exit_code:
        raise SandboxError(f"the builder failed: {done.stderr[-2000:].decode(errors='replace')}")


def _tag(reference: str) -> str:
    """The name under which the builder finds a base."""
    if "@" in reference:
        return f"localhost/pinned:{hashlib.sha256(reference.encode()).hexdigest()}"
    return reference if ":" in reference.rpartition("/")[2] else f"{reference}:latest"


def _placeholder(digest: str, tag: str, arch: Arch) -> tuple[bytes, str]:
    """An archive with an image's settings and none of its files, and the id of its one layer."""
    layer, layer_id = _layer(digest)
    config = {
        "architecture": arch.name,
        "os": "linux",
        "config": settings.read(store.path(digest)),
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer_id}"]},
        "history": [{"created": "1970-01-01T00:00:00Z", "created_by": digest}],
    }
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    files = {"manifest.json": msgspec.json.encode(manifest), "layer.tar": layer}
    return _tar(files | {"config.json": msgspec.json.encode(config)}), layer_id


def _layer(digest: str) -> tuple[bytes, str]:
    """A layer that differs for each base, so that the builder's cache tells them apart."""
    layer = _tar({digest: b""})
    return layer, hashlib.sha256(layer).hexdigest()


def _tar(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return out.getvalue()
