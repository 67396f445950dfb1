"""The `keelvm` command."""

import atexit
import gc
import logging
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module

import click

from keelvm_build.host.tools import BuildError
from vsock_rpc import GuestError

from ..errors import SandboxError

_OWN_FAILURE = 125
_MODULES = {
    "agent": "agent",
    "building": "build",
    "completion": "completion",
    "desktop": "desktop",
    "device": "vsock-device",
    "doctor": "doctor",
    "egress": "egress",
    "images": "images",
    "keys": "keys",
    "jobs": "exec shell ps logs attach kill",
    "listing": "ls stats inspect",
    "looking_back": "history diff",
    "mcp": "mcp",
    "repo": "repo",
    "sandboxes": "run start stop restart rm extend update console export",
    "serve": "serve",
    "snapshots": "snapshot fork pause resume",
    "space": "df prune",
    "ssh": "ssh-config ssh-proxy",
    "transfers": "cp forward",
}
# The sections of --help, by their modules. All others go into the last.
_SECTIONS = {
    "Coding agents": ("agent", "repo"),
    "Sandboxes": ("sandboxes", "listing", "looking_back"),
    "Commands and files": ("jobs", "transfers", "ssh", "desktop"),
    "Snapshots": ("snapshots",),
    "Network and servers": ("egress", "serve", "keys", "mcp"),
}


class _Commands(click.Group):
    """Only the module of the command that is asked for is imported."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for names in _MODULES.values() for name in names.split())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, names in _MODULES.items():
            if cmd_name in names.split():
                found = vars(import_module(f".commands.{module}", __name__)).values()
                return next(c for c in found if isinstance(c, click.Command) and c.name == cmd_name)
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rest = [m for m in _MODULES if not any(m in modules for modules in _SECTIONS.values())]
        for title, modules in {**_SECTIONS, "Building and setting up": rest}.items():
            names = [name for module in modules for name in _MODULES.get(module, "").split()]
            found = [c for name in names if (c := self.get_command(ctx, name)) and not c.hidden]
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:12}", c.get_short_help_str(80)) for c in found])


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="keelvm")
@click.option("-H", "--host", metavar="URL", help="Use a remote host.  [default: $KEELVM_HOST]")
def cli(host: str | None) -> None:
    """Run commands in microVM sandboxes."""
    if host is not None:
        os.environ["KEELVM_HOST"] = host


def _command_name(words: list[str]) -> str | None:
    skipped = 2 if words[:1] in (["-H"], ["--host"]) else 0
    return next((word for word in words[skipped:] if not word.startswith("-")), None)


def _is_local(words: list[str]) -> bool:
    return not (os.environ.get("KEELVM_HOST") or words[0].startswith("-") or "--help" in words)


def main() -> None:
    gc.set_threshold(50_000)  # Importing makes many objects, and no garbage.
    atexit.register(gc.freeze)  # Nor is any worth collecting on the way out.
    if _command_name(sys.argv[1:]) in ("run", "start", "agent") and _is_local(sys.argv[1:]):
        from ..start import spawning

        with suppress(OSError):  # Its imports then run beside ours.
            spawning.get_ready()
    from .output import LogFormatter, say  # It imports the client, so not before that.

    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler])
    # As exceptions, so that jobs are killed and the terminal is restored on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Where the exit code is a command's own, ours must stand apart from it.
    passes_code_on = _command_name(sys.argv[1:]) in ("agent", "run", "exec", "shell", "attach")
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(_OWN_FAILURE if passes_code_on else error.exit_code)
    except (SandboxError, GuestError, BuildError) as error:
        say(str(error))
    except OSError as error:
        path = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        say(f"{path}{error.strerror or error}")
    sys.exit(_OWN_FAILURE if passes_code_on else 1)
