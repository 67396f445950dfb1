"""Starting a sandbox in which a project's services run."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio

from keelvm_build import architectures, store
from keelvm_build.architectures import Arch
from vsock_rpc.internal import uninterrupted

from ..config.generated import VmOptions
from ..errors import SandboxError
from ..home import prune
from ..hosts.base import Host, explained
from ..sandbox import AsyncSandbox
from ..start.privileged import MAX_HARNESSES
from ..tasks import threaded
from . import containers, images, whole_vm
from .images import Builds
from .reading import Project
from .services import Service

T = TypeVar("T")

_LEAST_MEMORY = 4096  # MiB for a VM with Docker. It takes from the host only what it uses.
_DOCKERS_MEMORY = 1024


async def start(
    project: Project,
    options: VmOptions,
    builds: Builds,
    *,
    name: str | None = None,
    host: str | Host | None = None,
    is_trusted: bool = False,
) -> tuple[AsyncSandbox, dict[str, Service]]:
    """`options` override what follows from the project. After an error there is no sandbox.

    Images are built and pulled on this machine, and a remote host is sent the layers that it lacks.
    Only if the project `is_trusted` does a lone service's `image` mean what that option means.
    """
    named = images.arch_of(project, options.get("arch"))
    arch = named or architectures.choose()
    [(first_name, first), *_] = project.services.items()
    prepared: dict[str, containers.Image] = {}
    async with threaded(store.user()):
        if not whole_vm.can_run(project):
            prepared = await _in_thread(partial(_prepare_all, project, arch, builds))
            harnesses = [
                *{image.harness for image in prepared.values()},
                *(options.get("harnesses") or ()),
            ]
            options = _for_docker(project) | options | {"docker": True, "harnesses": harnesses}
        else:
            if is_trusted and "build" not in first:
                image = first["image"]
            else:
                image = store.path(
                    await _in_thread(partial(images.get, project, first, arch, builds))
                )
            options = whole_vm.options(first) | {"image": image} | options
            if first.get("network_mode") == "none":
                options |= {"allow": [], "secrets": [], "net": "none"}
        if named or prepared or not isinstance(options.get("image"), str):
            options |= {"arch": arch.name}
        box = await AsyncSandbox.start(name, host=host, **options)
    try:
        if prepared:
            return box, await containers.start(box, project, prepared)
        return box, {first_name: await whole_vm.start(box, first)}
    except BaseException:
        await uninterrupted(box.remove)
        raise


def _prepare_all(project: Project, arch: Arch, builds: Builds) -> dict[str, containers.Image]:
    found, built = {}, dict[str, str]()
    for name, service in sorted(project.services.items(), key=lambda pair: "build" not in pair[1]):
        tag = service.get("image", "").removesuffix(":latest")
        if "build" in service or tag not in built:
            found[name] = images.get(project, service, arch, builds)
            tags = [tag, *service["build"].get("tags", ())] if "build" in service else []
            built |= {one.removesuffix(":latest"): found[name] for one in tags}
        else:  # It runs on what another service builds.
            found[name] = built[tag]
    if len(set(found.values())) > MAX_HARNESSES - 2:
        raise SandboxError(f"a project's services may have up to {MAX_HARNESSES - 2} images")
    return {name: containers.prepare(digest, arch) for name, digest in found.items()}


def _for_docker(project: Project) -> VmOptions:
    cpus, memory = 1.0, 0
    for service in project.services.values():
        limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
        cpus = max(cpus, float(service.get("cpus") or limits.get("cpus") or 0))
        memory += int(service.get("mem_limit") or limits.get("memory") or 0) >> 20
    return {"cpus": math.ceil(cpus), "memory": max(_LEAST_MEMORY, memory + _DOCKERS_MEMORY) << 20}


async def _in_thread(work: Callable[[], T]) -> T:
    def run() -> T:
        with explained(), store.user():  # Its own, since a cancel leaves this thread running.
            result = work()
            prune.keep_limit()
            return result

    # A long build must not use up the shared threads.
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limiter)
