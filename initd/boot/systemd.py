"""Running the image's systemd as PID 1 of namespaces of its own, the way a container does.

It shares our mounts, so jobs and file calls see whatever it mounts. Each file call would have to
enter a mount namespace of its own, which would guard nothing from root.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

from vsock_rpc.disk import staging

from .. import console
from ..jobs.children import Children
from ..linux import pid_namespace, syscalls
from ..linux.fds import write_setting
from .filesystems import mounts
from .settings import BootError

_PROGRAMS = ("/usr/lib/systemd/systemd", "/lib/systemd/systemd")
_NOTIFY = "/run/keelvm/notify"
# By then it has mounted and cleaned /tmp, which would hide or delete a job's files.
_STARTED = {b"X_SYSTEMD_UNIT_ACTIVE=basic.target", b"READY=1"}
# A getty would hang up our console, and the image has no modules for our kernel.
_MASKED = ("console-getty.service", "getty@tty1.service", "systemd-modules-load.service")
_POWER_OFF = signal.SIGRTMIN + 4
_START_TIMEOUT = 240
_STOP_TIMEOUT = 40  # The host waits 60 s for all of a shutdown.


def start(cgroup: int) -> int:
    """Returns its pidfd once jobs can start. No thread may be running yet."""
    if not (program := next(filter(os.path.exists, _PROGRAMS), None)):
        raise BootError(
            f"there is no {_PROGRAMS[0]}: build the image with the package systemd-sysv"
        )
    os.makedirs("/run/systemd/system")
    for unit in _MASKED:
        os.symlink("/dev/null", f"/run/systemd/system/{unit}")
    proc, staging.own_process = (os.open(path, os.O_PATH) for path in ("/proc", "/proc/self"))
    ours = os.open("/proc/self/ns/pid", os.O_RDONLY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(_NOTIFY)
        syscalls.unshare(syscalls.CLONE_NEWPID)
        if not (pid := os.fork()):
            _exec(program, cgroup)
        syscalls.set_pid_namespace(ours)
        pid_namespace.enter(os.open(f"{pid}/ns/pid", os.O_RDONLY, dir_fd=proc), ours, proc)
        _wait_for_start(notices, pidfd := os.pidfd_open(pid))
    os.unlink(_NOTIFY)
    return pidfd


def stop(pidfd: int) -> None:
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, _POWER_OFF)
    deadline = time.monotonic() + _STOP_TIMEOUT
    while not select.select([pidfd], [], [], 0.05)[0]:
        Children().reap()  # Its namespace cannot end while a job's zombie is in it.
        if time.monotonic() > deadline:
            console.log(f"systemd did not power off within {_STOP_TIMEOUT} s")
            return


def _exec(program: str, cgroup: int) -> NoReturn:
    try:
        write_setting("cgroup.procs", 0, dir_fd=cgroup)
        syscalls.unshare(syscalls.CLONE_NEWCGROUP)
        syscalls.mount("proc", "/proc", "proc", mounts.NO_SUID_DEV_EXEC)
        mounts.mount_cgroups("/sys/fs/cgroup")
        os.setsid()
        os.execve(program, [program], {"container": "keelvm", "NOTIFY_SOCKET": _NOTIFY})
    except OSError as error:
        console.log(f"fatal: cannot start {program}: {error}")
    finally:
        os._exit(1)


def _wait_for_start(notices: socket.socket, pidfd: int) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while ready := select.select(
        [notices.fileno(), pidfd], [], [], max(0, deadline - time.monotonic())
    )[0]:
        if pidfd in ready:
            raise BootError("systemd ended as it started")
        if _STARTED & set(notices.recv(4096).split(b"\n")):
            return
    console.log(f"systemd has not reached basic.target after {_START_TIMEOUT} s: going on")
