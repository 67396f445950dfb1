"""What makes a guest itself: its clock, its entropy and valid names. For PID 1 only."""

import fcntl
import ipaddress
import os
import re
import struct
import time
from collections.abc import Mapping

from vsock_rpc.wire.errors import InvalidArgument

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def check_names(hostname: str | None, hosts: Mapping[str, str]) -> None:
    if hostname is not None and not (_NAME.fullmatch(hostname) and len(hostname) <= 64):
        raise InvalidArgument(f"a hostname is 1 to 64 of A-Z a-z 0-9 _ . -, not {hostname!r}")
    for name, address in hosts.items():
        if not _NAME.fullmatch(name):
            raise InvalidArgument(f"{name!r} is not a host's name")
        if "%" in str(ipaddress.ip_address(address)):
            raise InvalidArgument(f"{address!r} has a scope, which /etc/hosts cannot hold")


def set_clock(nanoseconds: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, nanoseconds)


def reseed(entropy: bytes) -> None:
    entropy = entropy[:512]
    fd = os.open("/dev/urandom", os.O_WRONLY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        fcntl.ioctl(fd, _RNDRESEEDCRNG)
    finally:
        os.close(fd)
