"""The VM options: as flags, and as a TOML file that the flags override."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import click
from msgspec import Struct, structs

from harness_loader import toml
from keelvm_build.images import containers
from keelvm_build.kernels import kernel

from ..config import options as vm_options
from ..config import rules
from ..config.options import CHOICES, VmOptions
from ..egress import secrets
from ..errors import SandboxError
from . import params
from .params import FILE, F


class ConfigFile(Struct):
    image: str | None = None
    root_disk: str | None = None
    harnesses: list[str] | None = None
    kernel: str | None = None
    cpus: int | None = None
    memory: str | int | None = None
    disk_size: str | int | None = None
    vmm: str | None = None
    accel: str | None = None
    privileged: bool | None = None
    net: str | None = None
    allow: list[str] | None = None
    secrets: list[str] | None = None
    guest_init: str | None = None
    lifetime: str | float | None = None
    idle_timeout: str | float | None = None
    wait: bool | None = None
    warm: bool | None = None


def options(function: F) -> F:
    return params.together(
        click.option("--image", metavar="FILE|REFERENCE", help="[default: Debian 13]"),
        click.option("--root-disk", type=Path, metavar="EXT4", help="Boot a copy of it as /."),
        click.option("--harness", "harnesses", type=FILE, multiple=True, help="A harness disk."),
        click.option(
            "--harness-env",
            multiple=True,
            metavar="HARNESS:NAME[=VALUE]",
            help="For its service alone, and not remembered.",
        ),
        _flag("--wait/--no-wait", "Until the harnesses' services are ready."),
        click.option("--kernel", metavar="debian|tuned|FILE", help="[default: debian]"),
        click.option("--cpus", type=int, help="[default: 1]"),
        params.size_option("--memory", "[default: 1G]"),
        params.size_option("--disk-size", "Of the sparse persistent disk.  [default: 256G]"),
        click.option("--vmm", type=click.Choice(CHOICES["vmm"])),
        click.option("--accel", type=click.Choice(CHOICES["accel"]), help="tcg emulates."),
        _flag("--privileged/--no-privileged", "Lift the seal: root can do anything in the guest."),
        click.option("--allow", multiple=True, metavar="HOST", help="Over HTTPS, by the gateway."),
        click.option(
            "--secret",
            "secrets",
            multiple=True,
            metavar="NAME@HOST",
            help="Your $NAME, which the gateway puts into requests to HOST.",
        ),
        click.option("--net", metavar="none|nat|tap:NAME", help="A NIC.  [default: none]"),
        click.option(
            "--guest-init", type=click.Choice(CHOICES["guest_init"]), help="Lifts the seal."
        ),
        params.duration_option("--lifetime", "Shut down this long after each start."),
        params.duration_option("--idle-timeout", "Shut down when unused for this long."),
        _flag("--warm/--no-warm", "Start a new sandbox from a cached boot."),
        click.option("--from", "snapshot", metavar="SNAPSHOT", help="Start a copy of it."),
        click.option("--cold", is_flag=True, help="Boot the disk, without the saved memory."),
        click.option("--config", type=FILE, help="A TOML file of these options."),
    )(function)


def take(arguments: dict[str, Any]) -> VmOptions:
    """Remove the VM options from a command's arguments."""
    config = arguments.pop("config")
    flags = {name: arguments.pop(name) for name in VmOptions.__annotations__}
    flags["harness_env"] = _harness_env(flags["harness_env"])
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    from_file = read_config(config) if config else {}
    if given.keys() & {"image", "root_disk"}:
        from_file = {k: v for k, v in from_file.items() if k not in ("image", "root_disk")}
    return cast(VmOptions, from_file | given)


def read_config(path: Path) -> dict[str, Any]:
    """Relative paths start at the file's own folder."""

    def locate(key: str, name: str) -> Path:
        if not (found := path.parent / Path(name).expanduser()).exists():
            raise ValueError(f"`{key}`: there is no file {found}")
        return found

    def check_rule(rule: str) -> str:
        start, has_ca, file = rule.partition(",ca=")
        rules.parse(rule := f"{start},ca={locate('allow', file)}" if has_ca else rule)
        return rule

    try:
        with open(path, "rb") as file:
            config = toml.decode(file.read(toml.MAX_SIZE + 1), ConfigFile)
        values = {key: value for key, value in structs.asdict(config).items() if value is not None}
        for key, value in values.items():
            try:
                vm_options.check({key: value})
            except (SandboxError, ValueError) as error:
                raise ValueError(f"`{key}`: {error}") from None
        if image := config.image:
            is_file = (path.parent / image).exists() or not containers.is_reference(image)
            values["image"] = locate("image", image) if is_file else image
        if config.root_disk:
            values["root_disk"] = locate("root_disk", config.root_disk)
        if config.kernel and config.kernel not in kernel.OURS:
            values["kernel"] = locate("kernel", config.kernel)
        if config.harnesses:
            values["harnesses"] = [locate("harnesses", name) for name in config.harnesses]
        if config.allow:
            values["allow"] = [check_rule(rule) for rule in config.allow]
        secrets.bindings(config.secrets or ())
    except (ValueError, RuntimeError, SandboxError) as error:
        raise click.ClickException(f"{path}: {error}") from None
    return values


def _flag(names: str, help: str) -> Callable[[F], F]:
    return click.option(names, default=None, help=help)


def _harness_env(settings: tuple[str, ...]) -> dict[str, dict[str, str]]:
    env: dict[str, dict[str, str]] = {}
    for setting in settings:
        harness, colon, rest = setting.partition(":")
        if not colon or "=" in harness:  # The setting is not shown, since it may hold a secret.
            raise click.BadParameter("expected HARNESS:NAME[=VALUE]", param_hint="--harness-env")
        if not (pair := params.environment((), [rest])):
            raise click.BadParameter(f"{rest} is not set here", param_hint="--harness-env")
        env.setdefault(harness, {}).update(pair)
    return env
