"""`keelvm images`."""

import fcntl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from keelvm_build import architectures, cache
from keelvm_build.architectures import Arch
from keelvm_build.host import locks
from keelvm_build.images import bases, containers, making
from vsock_rpc.internal import format_size

from ...errors import SandboxError
from ...home import images as named
from ...home import store
from .. import params
from ..output import moment, say, show_json, show_table


class _Image(NamedTuple):
    name: str
    kind: str
    created: float
    size: int
    arch: str | None


@click.group(invoke_without_command=True)
@click.pass_context
def images(ctx: click.Context) -> None:
    """List, pull and remove the images that --image takes by name."""
    if not ctx.invoked_subcommand:
        ctx.invoke(ls)


@images.command()
@params.json_option
def ls(as_json: bool) -> None:
    """List the named, the pulled and the built-in images that this machine has."""
    kinds: list[tuple[str, Arch | None, Mapping[str, Path | None]]]
    kinds = [("named", None, named.every())]
    for each in architectures.ALL:
        ours = {name: making.built_base_image(base, each) for name, base in bases.BY_NAME.items()}
        kinds += [("pulled", each, making.pulled_images(each)), ("built-in", each, ours)]
    found = [
        _Image(
            name,
            kind,
            path.lstat().st_mtime,
            path.stat().st_size,
            arch.name if arch else making.image_architecture(path),
        )
        for kind, arch, paths in kinds
        for name, path in sorted(paths.items())
        if path and path.exists()
    ]
    if as_json:
        show_json([image._asdict() for image in found])
        return
    rows = [(i.name, i.kind, moment(i.created), format_size(i.size), i.arch or "-") for i in found]
    show_table(("NAME", "KIND", "CREATED", "SIZE", "ARCH"), rows)


@images.command()
@click.argument("reference")
@click.option("-t", "--tag", "name", metavar="NAME", help="Name it, which keeps it from a prune.")
@params.arch_option
def pull(reference: str, name: str | None, arch: Arch) -> None:
    """Download an image from its registry."""
    if not containers.is_reference(f"docker://{reference.removeprefix('docker://')}"):
        raise SandboxError(f"a reference is NAME[:TAG][@DIGEST], and not {reference!r}")
    name = name and named.check_name(name)
    with locks.locked(store.users_lock(), mode=fcntl.LOCK_SH):
        path = making.pulled_image(reference, "always", arch)
        if name:
            named.add(name, store.add(path))
    say(f"pulled {reference} ({format_size(path.stat().st_size)})")


@images.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
def rm(names: Sequence[str]) -> None:
    """Remove named or pulled images. Sandboxes keep their own links to them."""
    pulled = [pair for arch in architectures.ALL for pair in making.pulled_images(arch).items()]
    if unknown := [name for name in names if not named.find(name) and name not in dict(pulled)]:
        raise SandboxError(f"there is no named or pulled image {unknown[0]!r}")
    for name in dict.fromkeys(names):
        if named.find(name):
            named.remove(name)
            continue
        for tag, path in pulled:
            if tag == name and path.exists():
                cache.discard(path.parent)
    say("removed; `keelvm prune` frees what no sandbox uses")
