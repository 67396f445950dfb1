"""A network namespace for the gateway's sockets, so that they take no port of the guest's."""

import os
import signal
import socket
from functools import partial

import trio

from ...jobs.children import Children
from ...linux import mount_views, syscalls
from .resolver import NETWORK

ROUTER, GUEST = "198.18.0.1", "198.18.0.2"  # The two ends of the veth pair that leads there.

_SCRIPT = "import gc, bundle; gc.disable(); bundle.load('initd.boot.nic').join_gateway()"
_NO_GROUP = 65534
_TIMEOUT = 60  # A job can stop the program.


async def make(runtime: int, children: Children) -> int:
    """Returns its descriptor. `initd.boot.nic` makes the pair, and runs in the folder `runtime`."""
    with syscalls.network_namespace(None):
        syscalls.unshare(syscalls.CLONE_NEWNET)
        made = syscalls.open_network_namespace()
    try:
        child = await children.spawn(partial(_spawn, runtime, made))
        with trio.move_on_after(_TIMEOUT):
            await child.wait()
        if child.exit is None:
            os.kill(child.pid, signal.SIGKILL)
        if child.exit is None or os.WIFSIGNALED(child.exit.status):
            raise InterruptedError("the set-up of the gateway's interface was killed: try again")
        if child.exit.status:
            raise OSError("the veth pair could not be made")
    except OSError:
        os.close(made)
        raise
    return made


def _spawn(runtime: int, namespace: int) -> int:
    with syscalls.network_namespace(namespace):
        far = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM)
    with far, socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM) as near:
        fds = near.fileno(), namespace, far.fileno()
        words = ["/ld.so", "--library-path", "/", "/python", "-c", _SCRIPT, *map(str, fds)]
        inherit = [(os.POSIX_SPAWN_DUP2, fd, fd) for fd in fds]
        # It is outside the jobs' cgroups. With two different groups, no job can trace it.
        with mount_views.rooted_at(runtime), syscalls.thread_ids(0, _NO_GROUP, [], real=True):
            words += GUEST, ROUTER, NETWORK
            return os.posix_spawn(words[0], words, {"PYTHONHOME": "/"}, file_actions=inherit)
