"""What an imported snapshot may say. Its record is a stranger's, and steers a VMM on this host."""

import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from keelvm_build import layered
from keelvm_build.host.tools import BuildError
from vsock_rpc import InvalidArgument
from vsock_rpc.internal import printable

from ..config import nic, options, rules
from ..config.options import OPTIONS
from ..errors import SandboxError
from ..vmm.machine import IMAGE, KERNEL, MEMORY, STATE, Machine, layer_file
from .records import SavedMachine

_DISK = re.compile(r"[A-Za-z0-9][\w.-]{0,90}\.sqfs", re.ASCII)
_MACHINE_TYPE = re.compile(r"q35|virt|(pc-q35|virt)-\d+\.\d+")
_VERSION = re.compile(r"\d+\.\d+(\.[\w.+-]{1,50})?", re.ASCII)


def check_names(saved: SavedMachine) -> None:
    """Raise unless each word that becomes a file's name or a VMM's option is one of ours."""
    machine = saved.machine
    disks = [*machine.read_only_disks, *(f"{name}.sqfs" for name in saved.config.harnesses)]
    if not all(map(_DISK.fullmatch, disks)) or not all(map(str.isalnum, machine.image_layers)):
        raise SandboxError("the exported snapshot names a file outside of itself")
    if not (_MACHINE_TYPE.fullmatch(machine.machine_type) and _VERSION.fullmatch(machine.version)):
        raise SandboxError("the exported snapshot is for no machine that keelvm makes")


def check_options(saved: SavedMachine, digests: Mapping[str, str]) -> None:
    """Raise unless a start could have stored them. `digests` are its read-only files', by name.

    A digest of any other file would make a cold boot take that file from this host.
    """
    config, machine = saved.config, saved.machine
    try:
        options.check({"labels": saved.labels})
        options.check({o.name: getattr(config, o.name) for o in OPTIONS if o.is_stored})
    except (TypeError, InvalidArgument) as error:
        raise SandboxError(f"the exported snapshot has a bad option: {error}") from None
    card = nic.parse(config.net)
    if not (
        config.image == digests.get(IMAGE)
        and not config.pending
        and config.kernel in ("debian", "tuned", digests[KERNEL])
        and all(digests.get(f"harness-{n}.sqfs") == d for n, d in config.harnesses.items())
        and all(rules.is_well_formed(rule) for rule in config.allow)
        and machine.nic == (card and card.device)
        and (machine.cpus, machine.memory) == (config.cpus, config.memory)
    ):
        raise SandboxError("the options of the exported snapshot do not fit its files")


def check_layers(folder: Path, machine: Machine, digests: Mapping[str, str]) -> None:
    """Raise unless it has each layer that its disks name. A boot would take this host's own."""
    try:
        named = {one for disk in machine.read_only_disks for one in layered.layers(folder / disk)}
    except BuildError as error:
        raise SandboxError(f"the exported snapshot has a bad image: {error}") from None
    if any(digests.get(layer_file(digest)) != digest for digest in named):
        raise SandboxError("the exported snapshot lacks a layer of its image")


def without_the_hosts(saved: SavedMachine) -> SavedMachine:
    """The record without the options that name something of the host's. `dropped` lists them."""
    config, machine, dropped = saved.config, saved.machine, [*saved.dropped]
    for option in OPTIONS:
        is_whole = option.names == "access" and option.name != "allow"  # Rules go one by one.
        if is_whole and (value := getattr(config, option.name)) != option.default:
            dropped += option.as_flags(value)
            config = structs.replace(config, **{option.name: option.default})
    inward = [rule for rule in config.allow if not rule.is_public_only]
    dropped += options.BY_NAME["allow"].as_flags(inward)
    allow = [rules.Rule(rule.name) for rule in config.allow if not rule.route]
    sizes = saved.sizes
    # Its guest would miss the card. And Firecracker opens the files that its saved state names.
    if machine.nic or machine.vmm != "qemu":
        sizes = {name: size for name, size in sizes.items() if name not in (MEMORY, STATE)}
        dropped.append("its memory, so it boots cold")
    return structs.replace(
        saved,
        config=structs.replace(config, allow=allow),
        machine=structs.replace(machine, nic=None),
        sizes=sizes,
        dropped=[printable(text)[:300] for text in dropped],
    )
