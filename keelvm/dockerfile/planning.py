"""From a Dockerfile's text to its steps, by BuildKit's own parser. Nothing in it is run."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from keelvm_build import buildkit, store
from keelvm_build.images import settings
from keelvm_build.images.settings import Settings

from ..errors import SandboxError
from .bases import Bases

MAX_IMAGES = 100


class Dockerfile(NamedTuple):
    path: Path  # For messages, and to tell whose cache mounts are whose.
    text: str
    context: Path
    ignored: str  # The text of its .dockerignore.
    arguments: Mapping[str, str] = {}
    target: str | None = None


class Input(Struct, frozen=True):
    """A filesystem that a step reads. One of the fields is set."""

    image: str | None = None
    step: int | None = None  # The number of an earlier one.
    context: str | None = None  # A digest, which is also the name of a tar in the scratch folder.


class Step(Struct):
    """An instruction that changes files. `reader/steps.go` describes the fields."""

    name: str
    line: int
    ops: list[bytes]
    inputs: list[Input] = []
    caches: list[str] = []
    secrets: dict[str, bool] = {}
    downloads: bool = False
    volatile: bool = False


class Plan(Struct):
    steps: list[Step] = []
    result: Input | None = None
    settings: Settings = field(default_factory=Settings)
    missing: dict[str, str] = {}
    images: dict[str, str] = {}  # Digests in the store, by the names in the inputs.


def make(file: Dockerfile, bases: Bases, secrets: Container[str], scratch: Path) -> Plan:
    """This pulls the bases, and packs into `scratch` what the steps read of the context."""
    request = {
        "text": file.text,
        "arguments": file.arguments,
        "target": file.target,
        "arch": bases.arch.name,
        "context": str(file.context.resolve()),
        "ignore": file.ignored,
        "scratch": str(scratch),
    }
    images: dict[str, str] = {}
    while (plan := _read(file, request, images)).missing:
        if len(images) + len(plan.missing) > MAX_IMAGES:
            raise SandboxError(f"a Dockerfile may take from up to {MAX_IMAGES} images")
        for name, arch in plan.missing.items():
            if arch != bases.arch.name:
                bases.arch.refuse(f"the base {name[:200]} in {file.path}", arch[:50])
        images |= {name: bases.get(name) for name in plan.missing}
    for step in plan.steps:
        for name, is_required in step.secrets.items():
            if is_required and name not in secrets:
                raise SandboxError(
                    f"{file.path}, line {step.line}: it needs the secret {name!r}: see --secret"
                )
    plan.images = images
    return plan


def _read(file: Dockerfile, request: Mapping[str, object], images: Mapping[str, str]) -> Plan:
    known = {name: settings.read(store.path(digest)) for name, digest in images.items()}
    try:
        return buildkit.read("dockerfile", {**request, "images": known}, Plan)
    except buildkit.Refused as error:
        separator = "," if str(error).startswith("line ") else ":"
        raise SandboxError(f"{file.path}{separator} {error}") from None
