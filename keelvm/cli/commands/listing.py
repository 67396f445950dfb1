"""The commands that describe sandboxes."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import click
from msgspec import structs

from vsock_rpc import GuestError
from vsock_rpc.internal import format_size, run_blocking

from ... import hosts
from ...blocking import Sandbox
from ...errors import NotRunning, SandboxError
from ...home.listing import SandboxInfo
from ...hosts.local import LocalHost
from ...vmm import usage
from .. import params, selecting
from ..output import age, say, show, show_json, show_table

_SAMPLE = 1.0


@click.command()
@selecting.label_option
@click.option("-q", "--quiet", is_flag=True, help="Print only the names.")
@params.json_option
def ls(labels: Mapping[str, str | None], quiet: bool, as_json: bool) -> None:
    """List sandboxes."""
    boxes = Sandbox.list(labels=labels)
    if as_json:
        show_json([box.name for box in boxes] if quiet else boxes)
    elif quiet:
        for box in boxes:
            show(box.name)
    else:
        header = "NAME STATE CPUS MEMORY HARNESSES IMAGE PARENT AGE USED DISK PORTS LABELS"
        has_nodes = any(box.node for box in boxes)
        rows = [[cell or "-" for cell in _row(box) + [box.node] * has_nodes] for box in boxes]
        show_table(header.split() + ["NODE"] * has_nodes, rows)


def _row(box: SandboxInfo) -> list[object]:
    return [
        *(box.name, box.state, box.cpus, format_size(box.memory), ",".join(box.harnesses)),
        *(box.source or (box.image or "")[:12], box.parent),
        *(age(box.created), age(box.last_used), format_size(box.disk_used)),
        ",".join(box.ports),
        ",".join(f"{k}={v}" for k, v in box.labels.items() if k != "keelvm.repo"),  # It is long.
    ]


class _Stats(NamedTuple):
    name: str
    cpu_percent: float  # Of one of the host's CPUs.
    memory_used: int
    memory: int
    disk_used: int


@click.command()
@selecting.names_argument
@selecting.label_option
@params.json_option
def stats(names: Sequence[str], labels: Mapping[str, str | None], as_json: bool) -> None:
    """Show what running sandboxes take of the host. This does not count as use of them."""
    if not isinstance(hosts.find(None), LocalHost):
        raise SandboxError("stats reads the VMs' processes, so run it on their own machine")
    wanted = {selecting.handle_of(name).name for name in names}
    boxes = [box for box in Sandbox.list(labels=labels) if box.name in wanted or not names]
    before, found = {}, []
    for box in boxes:
        with suppress(OSError):  # It has ended meanwhile.
            if box.vmm_pid:
                before[box.name] = usage.cpu_seconds(box.vmm_pid), time.monotonic()
    time.sleep(_SAMPLE if before else 0)
    for box in boxes:
        with suppress(OSError):
            if box.vmm_pid and box.name in before:
                cpu, began = before[box.name]
                share = (usage.cpu_seconds(box.vmm_pid) - cpu) / (time.monotonic() - began)
                used = usage.memory(box.vmm_pid)
                found.append(
                    _Stats(box.name, round(100 * share, 1), used, box.memory, box.disk_used)
                )
    if as_json:
        show_json([row._asdict() for row in found])
        return
    rows = [(name, f"{cpu:.0f}%", *map(format_size, sizes)) for name, cpu, *sizes in found]
    show_table(("NAME", "CPU", "MEMORY", "GUEST RAM", "DISK"), rows)


@click.command()
@params.name_argument
def inspect(name: str) -> None:
    """Print a sandbox's settings and, if it runs, the guest's state, as JSON."""
    if not (info := run_blocking(selecting.handle_of(name).describe)):
        raise NotRunning(f"sandbox {name!r} is still being made")
    guest = services = None
    if info.state == "running":
        try:
            with Sandbox.connect(name) as box:
                guest, services = box.info(), box.services()
        except GuestError as error:  # The VMM's pid matters most when the guest is stuck.
            say(str(error))
    show_json({**structs.asdict(info), "guest": guest, "services": services})
