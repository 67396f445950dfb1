"""Setting what makes a guest itself: clock, entropy and names. For PID 1 only."""

import fcntl
import ipaddress
import os
import re
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress

from vsock_rpc.wire.errors import InvalidArgument

from . import console
from .fds import read_file

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_OURS = b" # keelvm"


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


def set_names(hostname: str | None, hosts: Mapping[str, str]) -> None:
    """Our lines in /etc/hosts are marked, so that those of the guest's users stay."""
    if hostname is not None:
        socket.sethostname(hostname)
    hostname = socket.gethostname()
    pairs = [("localhost", "127.0.0.1"), ("localhost", "::1"), (hostname, "127.0.1.1")]
    ours = [f"{address}\t{name}".encode() + _OURS for name, address in [*hosts.items(), *pairs]]
    theirs = [line for line in _read("/etc/hosts").splitlines() if not line.endswith(_OURS)]
    try:
        _update("/etc/hosts", b"".join(line + b"\n" for line in ours + theirs))
        _update("/etc/hostname", hostname.encode() + b"\n")
    except OSError as error:
        if hosts:
            raise
        # A full disk must not lock its user out of the sandbox.
        console.say(f"the hostname is not in /etc: {error}")


def _read(path: str) -> bytes:
    with suppress(OSError):
        return read_file(path)
    return b""


def _update(path: str, content: bytes) -> None:
    if _read(path) != content:
        os.makedirs("/etc", exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(path + ".keelvm")
        with open(path + ".keelvm", "xb") as file:
            file.write(content)
        os.replace(path + ".keelvm", path)
