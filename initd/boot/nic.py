"""Setting up the NIC. It is a program of its own, so that PID 1 never holds pyroute2."""

import os
import sys
from ipaddress import IPv4Interface

from pyroute2.iproute.linux import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from . import guard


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
