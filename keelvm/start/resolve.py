"""From a VM's options to what the sandbox keeps, with its files in the store."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from harness_loader import manifest
from keelvm_build import architectures, disks, ext4, layered, rootfs, store
from keelvm_build.architectures import Arch
from keelvm_build.images import bases, making, pulling, references, roots, stacking, tags
from keelvm_build.kernels import kernel
from vsock_rpc.internal import format_size

from ..config import labels, rules, secrets
from ..config.generated import VmOptions
from ..config.kinds import MIB, File, NamedFile
from ..config.options import to_stored
from ..config.policy import Policy
from ..desktop import session
from ..errors import SandboxError
from ..home import images
from ..home.records import Config
from . import entrypoint, privileged
from .privileged import MAX_HARNESSES

UNBUILT = ""  # In place of the digest of one of our own images, until it has been built.


def resolve(options: VmOptions, saved: Config | None, policy: Policy | None = None) -> Config:
    """Lay the options over the saved ones, within a server's `policy`."""
    if policy:  # First, or an error would tell a client which folders the host has.
        policy.fit("mounts", options.get("mounts") or [])
    settings = to_stored(options)
    arch = saved.architecture if saved else architectures.choose(options.get("arch"))
    settings["arch"] = arch.name
    kept = saved.harnesses if saved else {}
    settings["harnesses"] = _harnesses(options.get("harnesses") or (), kept)
    if (choice := options.get("kernel")) is not None:
        settings["kernel"] = _kernel(choice, arch)
    base = _same_root(options, saved) if saved else _new_root(options, arch)
    if given_labels := options.get("labels"):
        settings["labels"] = labels.changed(base.labels, given_labels)
    config = structs.replace(base, **settings)
    config = policy.apply(config, settings) if policy else config
    if (saved or not config.has_image) and config.disk_size < base.disk_size:
        raise SandboxError(f"the disk is {format_size(base.disk_size)}, and cannot shrink")
    if config.run_entrypoint != base.run_entrypoint:
        config.harnesses = entrypoint.adjusted(config)
    privileged.check(config, options)
    if config.has_gateway:
        rules.require_gateway()
    if options.get("secrets"):
        secrets.check_rules(config.secrets, config.allow)
    return config


def stored_image(reference: str, pull: tags.Pull | None, arch: Arch) -> str:
    """The digest of a named image or, as in Docker, if there is none, of the registry's."""
    if pull != "always" and (digest := named_image(reference, arch)):
        return digest
    return pulling.image(reference, pull, arch)


def named_image(name: str, arch: Arch) -> str | None:
    """The digest of the image of that name. Raises if it is for another architecture."""
    if digest := images.find(name):
        store.use(digest)
        roots.check_image_architecture(name, store.path(digest), arch)
    return digest


def _new_root(options: VmOptions, arch: Arch) -> Config:
    if (disk := options.get("root_disk")) is not None:
        size = os.stat(disk).st_size
        if not ext4.space(Path(disk)):
            raise SandboxError(f"{disk} is not an ext4 file, so it cannot be a root disk")
        rootfs.check_architecture(Path(disk), arch)
        return Config(image=None, source=os.path.abspath(disk), disk_size=-(-size // MIB) * MIB)
    if (image := options.get("image")) is None:
        image = os.environ.get("KEELVM_IMAGE") or None
    if image is None:
        return Config(image=UNBUILT, source=bases.DEFAULT.name)
    if not (base := bases.named(image)):
        config = Config(image=_image(image, options, arch), source=_name(image))
        title = image.name if isinstance(image, NamedFile) else Path(image).name
        config.image_name = None if config.source else os.fsencode(title).decode(errors="replace")
        return config
    if images.find(base.name):  # It was named before there was a built-in one.
        raise SandboxError(
            f"{base.name} is a built-in image, and also one of yours. Write {base.name}:latest "
            f"for yours, or remove it: keelvm images rm {base.name}"
        )
    config = Config(image=UNBUILT, source=base.name)
    return structs.replace(config, memory=session.MEMORY) if base == bases.DESKTOP else config


def _same_root(options: VmOptions, saved: Config) -> Config:
    """A tag that has moved since, or a rebuilt image of ours, does not lock its sandbox out."""
    disk, image = options.get("root_disk"), options.get("image")
    if disk is not None and (saved.has_image or os.path.abspath(disk) != saved.source):
        raise SandboxError(f"this sandbox was not made from {disk}, and keeps its own disk")
    same_name = image is not None and saved.source and _name(image) == saved.source
    if image is not None and not same_name and not _is_saved_image(image, options, saved):
        raise SandboxError(f"this sandbox was made on another image than {image}, and needs it")
    return saved


def _is_saved_image(image: File, options: VmOptions, saved: Config) -> bool:
    if base := bases.named(image):  # No two builds are alike, so a new one is not worth the wait.
        built = making.built_base_image(base, saved.architecture)
        return built is not None and store.add(built) == saved.image
    digest = _image(image, options, saved.architecture)
    return digest == saved.image or stacking.joined_before(digest) == saved.image


def _name(image: File) -> str | None:
    """None for a file."""
    if not isinstance(image, str) or (os.path.isfile(image) and not bases.named(image)):
        return None
    is_known = bases.named(image) or images.find(image) or references.is_reference(image)
    return image if is_known else None


def _image(image: File, options: VmOptions, arch: Arch) -> str:
    if reference := _name(image):
        return stored_image(reference, options.get("pull"), arch)
    disks.check_image(Path(image))
    if not all(map(store.use, layered.layers(Path(image)))):
        raise SandboxError(f"{image} is only a part of a layered image: its layers are not here")
    roots.check_image_architecture(os.fspath(image), Path(image), arch)
    return store.add(Path(image))


def _kernel(choice: File, arch: Arch) -> str:
    if choice in (kernel.DEBIAN, kernel.TUNED):
        return str(choice)
    found = kernel.find(choice, arch)
    return kernel.DEBIAN if found.modules else store.add(found.file)


def _harnesses(files: Sequence[File], saved: dict[str, str]) -> dict[str, str]:
    given = [(os.fspath(file), disks.read_manifest(Path(file))) for file in files]
    manifest.check_together(given)
    if len(saved.keys() | {spec.name for _, spec in given}) > MAX_HARNESSES:
        raise SandboxError(f"a sandbox takes up to {MAX_HARNESSES} harnesses")
    return {**saved, **{spec.name: store.add(Path(file)) for file, spec in given}}
