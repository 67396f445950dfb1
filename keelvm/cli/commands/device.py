"""`keelvm vsock-device`: our vsock device, for a QEMU that someone else sets up."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

import click

from keelvm_build.host import tools

from ...errors import SandboxError
from ...vmm.vhost.device import Device
from ...vmm.vhost.rings import DeviceError

_DESCRIPTOR = 3


@click.command("vsock-device", context_settings={"allow_interspersed_args": False})
@click.argument("path", metavar="SOCKET")
@click.argument("command", nargs=-1, required=True)
def vsock_device(path: str, command: Sequence[str]) -> int:
    """Run a QEMU with a vhost-user-vsock device on descriptor 3, reached at firecracker:SOCKET."""
    command = command[1:] if command[0] == "--" else command
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        umask = os.umask(0o177)
        try:
            listener.bind(path)
        except OSError as error:
            raise SandboxError(f"cannot listen on {path}: {error.strerror or error}") from None
        finally:
            os.umask(umask)
        stack.callback(os.unlink, path)
        listener.listen(socket.SOMAXCONN)
        moved = f'exec "$@" {_DESCRIPTOR}<&{theirs.fileno()}'
        words = tools.tied_to_parent(["bash", "-c", moved, "keelvm", *command])
        vmm = stack.enter_context(subprocess.Popen(words, pass_fds=[theirs.fileno()]))
        theirs.close()
        stack.callback(vmm.terminate)
        try:
            Device(ours, listener).serve()
        except DeviceError as error:
            raise SandboxError(f"the guest broke the vsock device: {error}") from None
        return code if (code := vmm.wait()) >= 0 else 128 - code
