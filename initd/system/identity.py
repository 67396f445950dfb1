"""Setting the clock and reseeding the kernel's random numbers. For PID 1 only."""

import fcntl
import os
import struct
import time
from functools import cache

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


def set_clock(nanoseconds: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, nanoseconds)


@cache
def open_random() -> int:
    """The boot calls this first, since a privileged job can delete the device."""
    return os.open("/dev/urandom", os.O_WRONLY | os.O_NONBLOCK)


def reseed(entropy: bytes) -> None:
    entropy, fd = entropy[:512], open_random()
    fcntl.ioctl(fd, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
    fcntl.ioctl(fd, _RNDRESEEDCRNG)
