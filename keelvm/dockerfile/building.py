"""`build_image`: from a Dockerfile to a named image or a file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from keelvm_build import accel, architectures, results, store
from keelvm_build import cache as parts
from keelvm_build.architectures import Arch
from keelvm_build.images import making, stacking

from ..config.generated import VmOptions
from ..config.kinds import File
from ..config.options import to_stored
from ..errors import SandboxError
from ..home import images, prune
from ..hosts.base import explained
from . import planning, steps, texts
from .bases import Bases
from .planning import Dockerfile
from .secrets import MAX_SIZE


def build_image(
    context: File = ".",
    *,
    name: str | None = None,
    output: File | None = None,
    dockerfile: File | None = None,
    target: str | None = None,
    build_args: Mapping[str, str] | None = None,
    secrets: Mapping[str, str | bytes] | None = None,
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

    `secrets` are the values for `RUN --mount=type=secret`, by their ids.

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
    if output is not None and not Path(output).absolute().parent.is_dir():
        raise SandboxError(f"cannot write {output}: there is no such folder")
    path = folder / "Dockerfile" if dockerfile is None else Path(dockerfile)
    text, ignored = texts.read_inside(folder, path), texts.read_ignored(folder, path)
    file = Dockerfile(path, text, folder, ignored, dict(build_args or {}), target)
    values = {key: os.fsencode(value) for key, value in (secrets or {}).items()}
    with explained(), store.user():
        guest = architectures.choose(arch)
        given: VmOptions = {"allow": allow, "memory": memory, "host_proxy": host_proxy}
        options = steps.Options(machine(guest, cpus) | given, values, cache, on_output or len)
        digest = build(file, Bases(guest, pull, registries), options)
        if output is not None:
            making.flatten(digest, Path(output), guest)
        if name is not None:
            images.add(name, digest)
        prune.keep_limit()
    return name or os.path.abspath(output or "")


def machine(arch: Arch, cpus: int | None = None) -> VmOptions:
    """The builder's VM, unless more is asked for."""
    is_emulated = arch.is_foreign or accel.kvm_problem()
    cpus = cpus or (1 if is_emulated else min(len(os.sched_getaffinity(0)), 4))
    return {"arch": arch.name, "cpus": cpus, "memory": "2G"}


def build(file: Dockerfile, bases: Bases, options: steps.Options) -> str:
    """Returns the image's digest in the store. The caller is a `store.user`."""
    for key, value in file.arguments.items():
        if not (re.fullmatch(r"[^=\s\0]+", key) and isinstance(value, str) and "\0" not in value):
            raise SandboxError(
                f"the build argument {key!r} needs a plain name, and text as its value"
            )
    for key, secret in options.secrets.items():
        if len(secret) > MAX_SIZE:
            raise SandboxError(f"the secret {key!r} is larger than {MAX_SIZE >> 10} KiB")
    to_stored(options.machine)
    with parts.scratch() as scratch:
        plan = planning.make(file, bases, options.secrets, scratch)
        layers = steps.Run(file, plan, options, scratch).layers()
    return results.made(
        "built image",
        [layers, plan.settings, bases.arch.name],
        lambda: stacking.make_image(layers, plan.settings, bases.arch, "the image"),
    )
