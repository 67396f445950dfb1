"""The JSON of container images: indexes, manifests and configs."""

import hashlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..architectures import Arch
from ..host.tools import BuildError
from ..layered import MAX_LAYERS
from .settings import Settings

T = TypeVar("T")

MAX_SIZE = 4 << 20


class Platform(Struct):
    architecture: str = ""
    os: str = ""
    variant: str = ""


class Blob(Struct):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    size: int
    platform: Platform | None = None

    @property
    def file_name(self) -> str:
        return self.digest.removeprefix("sha256:")


class Manifest(Struct):
    config: Blob
    layers: Annotated[list[Blob], Meta(max_length=MAX_LAYERS)]


class _Index(Struct):
    manifests: list[Blob] | None = None


class _Config(Struct):
    architecture: str = "amd64"
    os: str = "linux"
    config: Settings | None = None


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise BuildError(f"the image's manifest cannot be read: {error}") from None


def choose(data: bytes, arch: Arch) -> str | None:
    """Given an index, the digest of its manifest for the architecture's oldest CPUs."""
    if (listed := decode(data, _Index).manifests) is None:
        return None
    platforms = [(one.platform or Platform(arch.name, "linux"), one) for one in listed]
    fitting = [
        (not one.platform, platform.variant, one.digest)
        for platform, one in platforms
        if (platform.architecture, platform.os) == (arch.name, "linux")
    ]
    if not fitting:
        raise BuildError(f"the image has no version for linux/{arch.name}")
    return min(fitting, key=lambda found: found[:2])[2]


def settings(config: bytes, arch: Arch) -> Settings:
    found = decode(config, _Config)
    if found.os != "linux":
        raise BuildError(f"the image is for {found.os}, not for linux")
    if found.architecture != arch.name:
        arch.refuse("the image", found.architecture)
    return found.config or Settings()
