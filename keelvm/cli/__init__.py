"""The `keelvm` command."""

import logging
import os
import signal
import sys

import click

from harness_loader.manifest import HarnessError
from keelvm_build.tools import BuildError
from vsock_rpc import GuestError

from ..errors import SandboxError
from . import building, device, doctor, jobs, sandboxes, snapshots, transfers
from .output import say

_OWN_FAILURE = 125


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="keelvm")
def cli() -> None:
    """Run commands in microVM sandboxes."""


for _command in (*sandboxes.COMMANDS, *snapshots.COMMANDS, *jobs.COMMANDS, *transfers.COMMANDS):
    cli.add_command(_command)
cli.add_command(building.build)
cli.add_command(device.vsock_device)
cli.add_command(doctor.doctor)


def main() -> None:
    logging.basicConfig(format="keelvm: %(message)s")
    # As exceptions, so that jobs are killed and the terminal is restored on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Where the exit code is a command's own, ours must stand apart from it.
    passes_code_on = sys.argv[1:2] in (["run"], ["exec"], ["shell"], ["attach"])
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(_OWN_FAILURE if passes_code_on else error.exit_code)
    except (SandboxError, GuestError, BuildError, HarnessError) as error:
        say(str(error))
    except OSError as error:
        path = "" if error.filename is None else f"{os.fsdecode(error.filename)}: "
        say(f"{path}{error.strerror or error}")
    sys.exit(_OWN_FAILURE if passes_code_on else 1)
