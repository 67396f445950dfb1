"""Setting up interfaces. This is a program of its own, so that PID 1 never holds pyroute2.

A first rule can come after the root has changed. So PID 1 keeps a detached, read-only mount of the
runtime, which is all that this program then sees.
"""

import os
import sys
from ipaddress import IPv4Interface

from pyroute2.iproute.linux import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from . import guard

_LOOPBACK = 1  # Its index.
_LOCAL = 255  # The routing table.


def main() -> None:
    if guard.arguments(os.getppid()) is None:
        sys.exit("keelvm: not started by a guest's PID 1, so doing nothing")
    address, gateway = sys.argv[1:]
    try:
        own = IPv4Interface(address)
        with IPRoute() as kernel:
            if not (found := kernel.link_lookup(ifname="eth0")):
                raise ValueError("the kernel has no virtio_net driver or device")
            kernel.addr("add", index=found[0], address=str(own.ip), prefixlen=own.network.prefixlen)
            kernel.link("set", index=found[0], state="up")
            if gateway:
                kernel.route("add", dst="0.0.0.0/0", gateway=gateway)
    except (ValueError, NetlinkError) as error:
        sys.exit(f"keelvm: fatal: cannot give eth0 the address {address}: {error}")
    os._exit(0)


def join_gateway() -> None:
    """Make the veth pair of `initd.network.egress.namespace`.

    It needs no guard, since it acts only through the netlink sockets that it is handed.
    """
    near_fd, far_namespace, far_fd = map(int, sys.argv[1:4])
    name, guest, router, names = "keelvm0", *sys.argv[4:]
    try:
        with IPRoute(fileno=near_fd) as near, IPRoute(fileno=far_fd) as far:
            peer = {"ifname": name, "net_ns_fd": far_namespace}
            near.link("add", ifname=name, kind="veth", peer=peer)
            for side, address in ((near, guest), (far, router)):
                [index] = side.link_lookup(ifname=name)
                side.addr("add", index=index, address=address, prefixlen=30)
                side.link("set", index=index, state="up")
            far.link("set", index=_LOOPBACK, state="up")
            far.route("replace", dst=names, type="local", scope="host", table=_LOCAL, oif=_LOOPBACK)
            far.route("add", dst="0.0.0.0/0", gateway=guest)  # To containers with no NAT.
            near.route("add", dst=names, gateway=router)
    except NetlinkError as error:
        sys.exit(f"keelvm: cannot make a veth pair: {error}")
    os._exit(0)
