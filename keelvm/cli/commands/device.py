"""`keelvm vsock-device`: our vsock device, for a QEMU that someone else sets up."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import click

from keelvm_build import programs

from ...errors import SandboxError
from ...vmm.vhost.device import Device
from ...vmm.vhost.memory import DeviceError

_EXEC = "import os, sys; os.dup2(int(sys.argv[1]), 3); os.execvp(sys.argv[2], sys.argv[2:])"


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
        moved = [sys.executable, "-I", "-c", _EXEC, str(theirs.fileno())]
        words = programs.tied_to_parent([*moved, *command])
        vmm = stack.enter_context(subprocess.Popen(words, pass_fds=[theirs.fileno()]))
        theirs.close()
        stack.callback(vmm.terminate)
        try:
            Device(ours, listener).serve()
        except DeviceError as error:
            raise SandboxError(f"the guest broke the vsock device: {error}") from None
        return code if (code := vmm.wait()) >= 0 else 128 - code
