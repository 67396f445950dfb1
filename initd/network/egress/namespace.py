"""A network namespace for the gateway's sockets, so that they take no port of the guest's.

Only PID 1 holds it. A veth pair joins it to the guest's, which routes all names' addresses there.
"""

import fcntl
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import trio

from ...jobs.children import Children
from ...linux import mount_views, syscalls
from .addresses import NETWORK

INTERFACE = "keelvm0"
ROUTER, GUEST = "198.18.0.1", "198.18.0.2"  # The pair's two ends.

_SIOCGSKNS = 0x894C  # A socket's namespace. Under the seal, /proc's links lead nowhere.
_SCRIPT = "import gc, bundle; gc.disable(); bundle.load('initd.boot.nic').join_gateway()"
_NO_GROUP = 65534
_TIMEOUT = 60  # A job can stop the program.


class Namespace:
    """Making one raises `OSError` if the kernel has no network namespaces."""

    def __init__(self) -> None:
        with _returning():
            syscalls.unshare(syscalls.CLONE_NEWNET)
            self._fd = _current()

    def close(self) -> None:
        os.close(self._fd)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets that this thread makes meanwhile stay in it. The block must not await."""
        with _returning():
            syscalls.set_network_namespace(self._fd)
            yield

    async def join(self, runtime: int, children: Children) -> None:
        """Make the pair and its routes, by running `initd.boot.nic` from the folder `runtime`."""
        child = await children.spawn(partial(self._spawn, runtime))
        if child.exit is None:
            child.on_exit = (ended := trio.Event()).set
            with trio.move_on_after(_TIMEOUT):
                await ended.wait()
        if child.exit is None:
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        if child.exit is None or child.exit.status:
            raise OSError(f"{INTERFACE} could not be made")

    def _spawn(self, runtime: int) -> int:
        netlink = partial(socket.socket, socket.AF_NETLINK, socket.SOCK_DGRAM, socket.NETLINK_ROUTE)
        with ExitStack() as stack:
            fds = [stack.enter_context(netlink()).fileno(), self._fd]
            with self.entered():
                fds.append(stack.enter_context(netlink()).fileno())
            words = ["/ld.so", "--library-path", "/", "/python", "-c", _SCRIPT, *map(str, fds)]
            words += [INTERFACE, GUEST, ROUTER, NETWORK]
            inherited = [(os.POSIX_SPAWN_DUP2, fd, fd) for fd in fds]
            # It is outside the jobs' cgroups. With two different groups, no job can trace it.
            with mount_views.rooted_at(runtime), syscalls.thread_ids(0, _NO_GROUP, [], real=True):
                return os.posix_spawn(words[0], words, {}, file_actions=inherited)


def has_interface() -> bool:
    with suppress(OSError):
        return socket.if_nametoindex(INTERFACE) > 0
    return False


def _current() -> int:
    with socket.socket(socket.AF_UNIX) as sock:
        return fcntl.ioctl(sock, _SIOCGSKNS)


@contextmanager
def _returning() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(os.close, ours := _current())
        stack.callback(syscalls.set_network_namespace, ours)
        yield
