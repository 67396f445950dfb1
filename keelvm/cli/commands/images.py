"""`keelvm images`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from keelvm_build import architectures, store
from keelvm_build.architectures import Arch
from keelvm_build.images import bases, making, pulling, references, roots, tags
from vsock_rpc.internal import format_size

from ...errors import SandboxError
from ...home import images as named
from ...home import prune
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
        pulled = {tag.reference: store.path(digest) for tag, digest in pulling.every(each)}
        kinds += [("pulled", each, pulled), ("built-in", each, ours)]
    found = [
        _Image(
            name,
            kind,
            path.lstat().st_mtime,
            store.size(path),
            arch.name if arch else roots.image_architecture(path),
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
    if not references.is_reference(f"docker://{reference.removeprefix('docker://')}"):
        raise SandboxError(f"a reference is NAME[:TAG][@DIGEST], and not {reference!r}")
    name = name and named.check_name(name)
    with store.using():
        digest = pulling.image(reference, "always", arch)
        if name:
            named.add(name, digest)
        prune.keep_limit()
        say(f"pulled {reference} ({format_size(store.size(store.path(digest)))})")


@images.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
def rm(names: Sequence[str]) -> None:
    """Remove named or pulled images, and free what no other image or sandbox has."""
    pulled = [(arch, *pair) for arch in architectures.ALL for pair in pulling.every(arch)]
    known = {tag.reference for _, tag, _ in pulled}
    if unknown := [name for name in names if not named.find(name) and name not in known]:
        raise SandboxError(f"there is no named or pulled image {unknown[0]!r}")
    own = {name: digest for name in names if (digest := named.find(name))}
    going, kept = set(own.values()), set()
    for name in own:
        if named.find(name):  # It may be given twice, with and without `:latest`.
            named.remove(name)
    for arch, tag, digest in pulled:
        if tag.reference in names and tag.reference not in own:
            tags.forget(tag, arch)
            going.add(digest)
        else:
            kept.add(digest)
    say(f"freed {format_size(prune.remove_images(going, kept))}")
