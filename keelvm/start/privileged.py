"""The disks that keelvm adds to a guest without the seal: the kernel's modules, and Docker.

Like the kernel, they are taken anew at each cold boot.
"""

from contextlib import suppress
from pathlib import Path

from harness_loader import manifest
from keelvm_build import disks, store
from keelvm_build.docker import disk as docker
from keelvm_build.kernels import kernel, modules

from ..config.generated import VmOptions
from ..errors import SandboxError
from ..home.records import Config

MAX_HARNESSES = 12  # Firecracker has 17 devices in all.


def check(config: Config, given: VmOptions) -> None:
    if not config.docker:
        return
    if given.get("privileged") is False:
        raise SandboxError("Docker has to mount, so a sandbox that has it is privileged")
    if config.kernel == kernel.TUNED:
        raise SandboxError("the tuned kernel cannot run Docker: use the default one")
    if docker.NAME in config.harnesses:
        raise SandboxError(f"Docker runs as the service {docker.NAME!r}, which is a harness's name")
    if len(config.harnesses) > MAX_HARNESSES - 2:
        raise SandboxError(f"a sandbox with Docker takes up to {MAX_HARNESSES - 2} harnesses")


def extras(config: Config) -> tuple[dict[str, str], list[str]]:
    """The disks' digests by their names in the VM, and the kernel's arguments."""
    arch = config.architecture
    added: dict[str, Path] = {"docker.sqfs": docker.harness(arch)} if config.docker else {}
    arguments = ["keelvm.privileged"]
    if config.kernel == kernel.DEBIAN and len(config.harnesses) < MAX_HARNESSES:
        ours = modules.disk(arch)
        if not any(_overlaps(ours.spec, digest) for digest in config.harnesses.values()):
            added["modules.sqfs"] = ours.path
            arguments.append(ours.kernel_argument)
    return {name: store.add(path) for name, path in added.items()}, arguments


def _overlaps(ours: manifest.Manifest, digest: str) -> bool:
    """Whether the user brings modules on a harness disk of their own."""
    with suppress(FileNotFoundError):  # The store was emptied, and the sandbox has its own link.
        place = disks.read_manifest(store.path(digest)).mount_point.removeprefix("/usr")
        return f"{ours.mount}/".startswith(f"{place}/") or place.startswith(f"{ours.mount}/")
    return False
