"""`keelvm build`."""

from pathlib import Path

import click

from keelvm_build import disks
from vsock_rpc.wire.units import format_size

from .output import say


@click.group()
def build() -> None:
    """Build disks."""


@build.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), metavar="FILE")
def harness(folder: Path, output: Path) -> None:
    """Pack FOLDER, which holds a harness.toml, as a read-only disk."""
    spec = disks.harness(folder, output)
    size = format_size(output.stat().st_size)
    say(f"wrote {output} ({size}): harness {spec.name!r}, which mounts at {spec.mount_point}")
