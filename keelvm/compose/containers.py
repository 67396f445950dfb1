"""Running a project's services with Docker inside the VM, on images that are the host's.

Docker gets each image as its settings and one empty layer. A read-only disk with the image's layers
is then mounted where that layer's files would be, so nothing is copied or unpacked.
"""

import copy
import hashlib
import io
import json
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from keelvm_build import store
from keelvm_build.architectures import Arch
from keelvm_build.images import settings, stacking

from .. import readiness
from ..errors import SandboxError
from ..sandbox import AsyncSandbox
from .reading import Project
from .services import ROOT, Service, docker

_FOLDER = "/project"
_FILE = "/var/lib/keelvm-compose.json"
_COMPOSE = ["compose", f"--file={_FILE}", "--ansi=never"]
_ADOPT = """docker load --quiet > /dev/null
folder=$(docker image inspect --format '{{.GraphDriver.Data.UpperDir}}' "$0")
/run/keelvm-docker/sbin/busybox mount -o bind "$1" "$folder"
"""
# Beside a task are often its owner's keys, and an evaluation's logs with the right answers.
_PRIVATE = ["/.env", "/.git", "/.venv", "/logs/"]
_DONE_WITH = ("build", "env_file", "label_file", "platform", "develop", "profiles")


class Image(NamedTuple):
    tag: str
    harness: Path
    folder: str  # Where that has the files.
    placeholder: bytes  # For `docker load`.


def prepare(digest: str, arch: Arch) -> Image:
    harness, folder = stacking.make_harness(stacking.layers_of(digest))
    layer = _tar({digest: b""})  # It differs for each image, so that each has a folder of its own.
    config = {
        "architecture": arch.name,
        "os": "linux",
        "config": settings.read(store.path(digest)),
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    tag = f"keelvm:{digest[:16]}"
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
    files = {"manifest.json": msgspec.json.encode(manifest), "layer.tar": layer}
    return Image(
        tag, store.path(harness), folder, _tar(files | {"config.json": msgspec.json.encode(config)})
    )


async def start(
    box: AsyncSandbox, project: Project, images: Mapping[str, Image]
) -> dict[str, Service]:
    """Return once each service is healthy, or has done its work. `images` are by service."""
    for image in set(images.values()):
        command = ["sh", "-ec", _ADOPT, image.tag, image.folder]
        await box.run(command, input=image.placeholder, user=ROOT, check=True)
    await _copy_files(box, project := copy.deepcopy(project))
    for name, service in project.services.items():
        for key in _DONE_WITH:
            service.pop(key, None)
        for volume in service.get("volumes", ()):
            if "bind" in volume:  # The guest's Compose is from before this became the default.
                volume["bind"].setdefault("create_host_path", True)
        service.update(image=images[name].tag, pull_policy="never")
    if "secrets" in project.project:
        used = project.at_run_time("secrets")
        project.project["secrets"] = {name: project.project["secrets"][name] for name in used}
    await box.files.write(_FILE, json.dumps(project.project).replace("$", "$$"), user=ROOT)
    kinds = (project.project.get(kind, {}).values() for kind in ("secrets", "configs"))
    env = {
        n: project.env.get(n, "") for kind in kinds for one in kind if (n := one.get("environment"))
    }
    try:
        await docker(box, *_COMPOSE, "up", "--wait", f"--wait-timeout={readiness.TIMEOUT}", env=env)
    except SandboxError as error:
        logs = await docker(box, *_COMPOSE, "logs", "--tail=10")
        raise SandboxError(f"{error}\n{logs[-4000:]}".strip()) from None
    ids = (await docker(box, *_COMPOSE, "ps", "--all", "--quiet")).split()
    found: list[dict[str, Any]] = json.loads(await docker(box, "inspect", *ids))
    return {
        one["Config"]["Labels"]["com.docker.compose.service"]: Service(
            one["Config"]["WorkingDir"] or "/", one["Id"]
        )
        for one in found
    }


async def _copy_files(box: AsyncSandbox, project: Project) -> None:
    """Send what volumes, secrets and configs name, and have them name the copies."""
    named = [(settings, key, Path(settings[key])) for _, settings, key in project.copied()]
    paths = {path for _, _, path in named}
    top = os.path.commonpath(
        [project.folder, *(path.parent for path in paths - {Path(project.folder)})]
    )
    for path in paths:
        if paths.isdisjoint(path.parents) and os.path.exists(path):  # noqa: ASYNC240
            copied = f"{_FOLDER}/{path.relative_to(top)}"
            await box.files.upload(
                path, copied, exclude=_PRIVATE if path == Path(project.folder) else (), user=ROOT
            )
    for given, key, path in named:
        given[key] = f"{_FOLDER}/{path.relative_to(top)}"


def _tar(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return out.getvalue()
