"""`keelvm build`. What goes into a boot prints its kernel arguments on standard output."""

import csv
import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from harness_loader.image import Defaults
from harness_loader.manifest import HarnessError
from keelvm_build import disks, initramfs, rootfs
from keelvm_build.architectures import Arch
from keelvm_build.host.files import atomic_write
from keelvm_build.host.tools import BuildError
from keelvm_build.images import bases, making, tags
from keelvm_build.images.making import Recipe
from keelvm_build.kernels import drivers, kernel
from vsock_rpc.internal import format_size

from ...config.options import BY_NAME
from .. import params
from ..output import say, show, write
from ..params import FILE, F

_PULL = BY_NAME["pull"]
_BAKED = f"root=/dev/vda rw devtmpfs.mount=1 init={rootfs.INIT}"
_WITH_INITRAMFS = "keelvm.root=/dev/vda"


def _recipe_options(function: F) -> F:
    return params.together(
        click.option("-p", "--packages", multiple=True, metavar="NAME,...", help="Debian's."),
        click.option("--setup", type=FILE, metavar="SCRIPT", help="Run in Debian's root."),
        click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="For all jobs."),
        click.option("-u", "--user", metavar="USER[:GROUP]", help="Jobs' default."),
        click.option("-w", "--workdir", metavar="DIR", help="Jobs' default."),
        params.arch_option,
        params.output_option,
    )(function)


@click.group()
def build() -> None:
    """Build images, disks and kernels."""


@build.command()
@click.argument("source", required=False, metavar="[SOURCE]")
@_recipe_options
@click.option("--pull", type=click.Choice(_PULL.kind.choices), help=_PULL.help)
def image(source: str | None, output: Path, **options: Any) -> None:
    """Make an image for --image.

    SOURCE is `minimal` or `default` (keelvm's own Debian images), a folder, a root tar,
    a `docker save` or OCI archive, or a registry's reference.
    """
    making.build(_recipe(source, **options), output)
    _wrote(output)


@build.command("dockerfile")
@click.argument("context", default=".", type=click.Path(path_type=Path))
@click.option("-f", "--file", "dockerfile", metavar="FILE", help="[default: CONTEXT/Dockerfile]")
@click.option("-t", "--tag", "name", metavar="NAME", help="Name the image, for --image NAME.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Write it.")
@click.option("--target", metavar="STAGE", help="The stage to build.  [default: the last]")
@click.option("--build-arg", "arguments", multiple=True, metavar="NAME[=VALUE]", help="Set an ARG.")
@click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="id=ID[,src=FILE|,env=NAME]",
    help="For RUN --mount=type=secret.",
)
@click.option("--allow", multiple=True, metavar="RULE|@FILE|none", help="[default: *]")
@click.option(
    "--registry",
    "registries",
    multiple=True,
    metavar="PREFIX",
    help="Bases there get your credentials, and may be at private addresses.",
)
@click.option("--host-proxy", is_flag=True, help=BY_NAME["host_proxy"].help)
@click.option("--cache/--no-cache", default=True, help="Reuse earlier builds' steps.")
@click.option("--pull", type=click.Choice(_PULL.kind.choices), help=_PULL.help)
@click.option("--cpus", type=int, help="Of the VM.  [default: up to 4, or 1 if emulated]")
@click.option("--memory", default="2G", metavar="SIZE", show_default=True, help="Of the VM.")
@params.arch_option
def dockerfile_(
    arguments: Sequence[str],
    secrets: Sequence[str],
    allow: Sequence[str],
    arch: Arch,
    **options: Any,
) -> None:
    """Build a Dockerfile inside a VM, with no Docker and no root."""
    from ...dockerfile.building import build_image

    if options["name"] is None and options["output"] is None:
        raise click.UsageError("give -t NAME or -o FILE")
    image = build_image(
        build_args=params.environment((), arguments),
        secrets=dict(map(_secret, secrets)),
        allow=[] if allow == ("none",) else allow or ["*"],
        arch=arch.name,
        on_output=partial(write, 2),
        **options,
    )
    say(f"built {image}")


@build.command("rootfs")
@click.option("--from", "source", metavar="SOURCE", help="[default: minimal]")
@_recipe_options
@params.size_option("--size", "Of the sparse file.  [default: the content and 2G]")
@click.option("--kernel", "choice", metavar="FILE", help="Check that this kernel can boot it.")
def rootfs_(output: Path, size: int | None, choice: str | None, arch: Arch, **options: Any) -> None:
    """Make an ext4 root with keelvm as its init, for a VM that you start yourself.

    SOURCE is an ext4, or anything that `build image` takes.
    """
    if choice is not None:
        if (found := kernel.find(choice, arch)).modules:
            raise BuildError("Debian's kernel has its drivers as modules, so it needs an initramfs")
        drivers.require(choice, found.missing, drivers.ALWAYS)
        drivers.check_for_any_use(choice, found.missing, arch)
    rootfs.build(_recipe(arch=arch, **options), output, size)
    _wrote(output, _arguments(arch, _BAKED))


@build.command("initramfs")
@click.option("--kernel", "choice", default=kernel.DEBIAN, metavar="debian|tuned|FILE")
@params.arch_option
@params.output_option
def initramfs_(choice: str, arch: Arch, output: Path) -> None:
    """Make an initramfs with keelvm, and the modules that the kernel needs."""
    with atomic_write(output) as draft:
        found = kernel.Kernel(Path()) if choice == kernel.TUNED else kernel.find(choice, arch)
        drivers.require(choice, found.missing, drivers.FOR_INITRAMFS)
        drivers.check_for_any_use(choice, found.missing, arch)
        shutil.copyfile(initramfs.initramfs(found.modules, arch), draft)
    _wrote(output, _arguments(arch, _WITH_INITRAMFS))


@build.command("kernel")
@click.option("--tuned", is_flag=True, help="Compile one with no modules, in place of Debian's.")
@params.arch_option
@params.output_option
def kernel_(tuned: bool, arch: Arch, output: Path) -> None:
    """Write a kernel that both Firecracker and QEMU boot."""
    with atomic_write(output) as draft:
        shutil.copyfile(kernel.find(kernel.TUNED if tuned else kernel.DEBIAN, arch).file, draft)
    if not tuned:
        say("this kernel needs the modules in `keelvm build initramfs`")
    _wrote(output, _arguments(arch, _BAKED if tuned else _WITH_INITRAMFS))


@build.command()
@click.argument("name", metavar="AGENT[@VERSION]")
@click.option("--allow", multiple=True, metavar="RULE", help="What it may reach.  [default: *]")
@click.option("--host-proxy", is_flag=True, help=BY_NAME["host_proxy"].help)
@params.arch_option
def agent(name: str, allow: Sequence[str], host_proxy: bool, arch: Arch) -> None:
    """Install the newest version of a coding agent now, for `keelvm agent`."""
    from ...agents import install, spec

    if not (found := spec.load(name)).spec.program:
        raise click.UsageError(f"{found.name} names no package, so there is nothing to install")
    disk, version = install.harness(
        found, arch, host="", allow=allow or ["*"], host_proxy=host_proxy, renew=True
    )
    say(f"{found.name} {version} is ready ({format_size(disk.stat().st_size)})")


@build.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@params.output_option
def harness(folder: Path, output: Path) -> None:
    """Pack FOLDER, which holds a harness.toml, as a read-only disk."""
    try:
        spec = disks.harness(folder, output)
    except HarnessError as error:
        raise BuildError(str(error)) from None
    size = format_size(output.stat().st_size)
    say(f"wrote {output} ({size}): harness {spec.name!r}, which mounts at {spec.mount_point}")


def _secret(spec: str) -> tuple[str, bytes]:
    """As in Docker, an id alone means the variable of that name, or else the file."""
    fields = dict(field.partition("=")[::2] for field in next(csv.reader([spec]), []))
    name, kind = fields.pop("id", ""), fields.pop("type", None)
    source, variable = (
        fields.pop("src", None) or fields.pop("source", None),
        fields.pop("env", None),
    )
    if fields or not name or kind not in (None, "file", "env"):
        raise click.UsageError("a build's --secret is id=ID, id=ID,src=FILE or id=ID,env=NAME")
    if variable or kind == "env" or (not (source or kind) and name in os.environ):
        if (variable := variable or source or name) not in os.environ:
            raise click.UsageError(f"the secret {name!r} is ${variable}, which is not set")
        return name, os.fsencode(os.environ[variable])
    with open(os.path.expanduser(source or name), "rb") as file:
        return name, file.read(1 << 20)


def _recipe(
    source: str | None,
    packages: Sequence[str],
    setup: Path | None,
    env: Sequence[str],
    user: str | None,
    workdir: str | None,
    arch: Arch,
    pull: tags.Pull | None = None,
) -> Recipe:
    try:
        defaults = Defaults(params.environment((), env), user, workdir)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    names = tuple(name for names in packages for name in names.replace(",", " ").split())
    return Recipe(_source(source), names, setup, defaults, pull, arch=arch)


def _source(given: str | None) -> str | bases.Base:
    if given is None:
        return bases.MINIMAL
    return given if Path(given).exists() else bases.BY_NAME.get(given, given)


def _arguments(arch: Arch, for_root: str) -> str:
    """They suit both VMMs. A console that the machine lacks is passed over."""
    consoles = [word for word in arch.board.arguments if word.startswith("console=")]
    words = dict.fromkeys([*consoles, *arch.firecracker_arguments])
    return f"quiet {' '.join(words)} keelvm.init {for_root}"


def _wrote(output: Path, arguments: str | None = None) -> None:
    size = format_size(output.stat().st_size)
    say(f"wrote {output} ({size})" + ("; the kernel arguments are:" if arguments else ""))
    if arguments:
        show(arguments)
