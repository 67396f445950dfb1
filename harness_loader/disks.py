"""Telling harness disks from other disks, and putting them in place."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import structs

from . import image, manifest
from .manifest import HarnessError, Manifest


class Harness(NamedTuple):
    disk: str
    manifest: Manifest


def find(folders: Mapping[str, str]) -> list[Harness]:
    """The harnesses among the given disks, each mapped to the folder where it can be read."""
    found = [
        Harness(disk, manifest.load(folder, f"{manifest.FILENAME} on {disk}"))
        for disk, folder in folders.items()
        if os.path.lexists(os.path.join(folder, manifest.FILENAME))
        and not os.path.lexists(os.path.join(folder, image.PATH))
    ]
    manifest.check_together(found)
    return found


def make_mount_point(path: str) -> str:
    """Returns its real path. The root outlives boots, and a job may have left a link on the way."""
    manifest.check_mount_point(target := os.path.realpath(path))
    os.makedirs(target, exist_ok=True)
    return target


def mount_all(harnesses: list[Harness], mount: Callable[[str, str], None]) -> list[Manifest]:
    """Call `mount(disk, folder)` for each, once the real root is in place.

    Returns the manifests by name, with no symlink in `mount` that a job could redirect.
    """
    mounted = []
    for disk, spec in harnesses:
        try:
            mount(disk, target := make_mount_point(spec.mount_point))
        except (OSError, HarnessError) as error:
            raise HarnessError(f"cannot mount harness {spec.name!r} on {disk}: {error}") from None
        mounted.append(structs.replace(spec, mount=target))
    return sorted(mounted, key=lambda spec: spec.name)
