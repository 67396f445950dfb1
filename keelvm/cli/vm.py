"""The VM options as flags, which override those of a `--config` file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import click

from vsock_rpc.internal import format_size

from ..blocking import Sandbox
from ..config import file, rulefiles, rules
from ..config.generated import VmOptions
from ..config.options import OPTIONS, Option
from ..errors import SandboxError
from . import params, secret_commands
from .params import FILE, F


def options(function: F) -> F:
    config = click.option("--config", type=FILE, help="A TOML file of these options.")
    return params.together(*map(_flag, OPTIONS), secret_commands.option, config)(function)


def take(arguments: dict[str, Any], sandbox: str | None = None) -> VmOptions:
    """Remove the VM options from a command's arguments. They are for that sandbox, if any."""
    config = arguments.pop("config")
    flags = {option.name: arguments.pop(option.name) for option in OPTIONS}
    flags["harness_env"] = _harness_env(flags["harness_env"]) or None
    flags["labels"] = dict(text.partition("=")[::2] for text in flags["labels"]) or None
    flags |= {name: [] for name in ("mounts", "ports", "secrets") if flags[name] == ("none",)}
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    from_file = read_config(config) if config else {}
    if given.keys() & {"image", "root_disk"}:
        from_file = {k: v for k, v in from_file.items() if k not in ("image", "root_disk")}
    taken = cast(VmOptions, from_file | given)
    if allow := taken.get("allow"):  # Read once: it may be a pipe, and `serve` starts many times.
        taken["allow"] = rulefiles.parse_all(allow, _checked_rule)
    if commands := arguments.pop("secret_commands"):
        info = next((one for one in Sandbox.list() if one.name == sandbox), None)
        mounted = [*(taken.get("mounts") or ()), *(info.mounts if info else ())]
        taken["secrets"] = secret_commands.added(taken.get("secrets") or (), commands, mounted)
    return taken


def read_config(path: Path) -> dict[str, object]:
    try:
        return file.read(path)
    except SandboxError as error:
        raise click.ClickException(str(error)) from None


def _checked_rule(text: str) -> str:
    rules.parse(text)
    return text


def _flag(option: Option) -> Callable[[F], F]:
    kind, name = option.kind, option.long_flag.removeprefix("--")
    if kind.argument is bool:
        # Only what a file or an earlier start can turn on needs a way to turn it off.
        names = f"--{name}/--no-{name}" if kind.in_file else f"--{name}"
        return click.option(names, option.name, is_flag=True, default=None, help=option.help)
    # The table's `arch` is that of old records. A new sandbox gets the host's.
    is_shown = isinstance(option.default, str | int) and option.name != "arch"
    default = option.default if is_shown else None
    if kind.metavar == "SIZE" and isinstance(default, int):
        default = format_size(default)
    parse = FILE if kind.must_exist else kind.from_text
    return click.option(
        *([f"-{option.short}"] if option.short else []),
        f"--{name}",
        option.name,
        type=click.Choice(kind.choices) if kind.choices else parse,
        metavar=kind.metavar,
        multiple=kind.repeated,
        help=option.help + ("" if default is None else f"  [default: {default}]"),
    )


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
