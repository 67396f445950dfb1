"""Reporting each step of a lifecycle to the test, which may hold it up or fail it.

A step is a call on the fake driver or its guest, a program that is run, or a change to a file.
"""

import os
import socket
import subprocess
import sys

ADDRESS = "FAKE_STEPS"  # The variable with the path of the test's socket.
ALL = "FAKE_ALL_STEPS"  # If this variable is set, a supervisor reports its changes to files too.

_CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.fsync"}


def report(step):
    """Return when the test lets the step go ahead, or raise the OSError that the test raised."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(os.environ[ADDRESS])
        sock.send(f"{os.getpid()} {step}".encode())
        if code := int(sock.recv(16) or 0):
            raise OSError(code, os.strerror(code))


class Audit:
    """While `listener` is set, it gets this process's audit events, and may raise to fail them."""

    listener = None


def report_changes(event, args):
    """A listener for `Audit`. What would change nothing is no step."""
    if event == "subprocess.Popen":
        report(f"run {os.path.basename(args[0])}")
    elif event in _CHANGES or (
        event == "open" and args[2] & os.O_CREAT and type(args[0]) is not int
    ):
        path = str(args[1] if event in ("os.link", "os.symlink") else args[0])
        is_there = os.path.lexists(path)
        if (event, is_there) not in (("os.mkdir", True), ("os.remove", False)):
            report(f"{event.removeprefix('os.')} {os.path.basename(path)}")


def killed_at(step, *words):
    """Run keelvm's command, which ends at once at that change to a file. Returns whether it did."""
    script = (
        "import itertools, os, sys; from keelvm.cli import main; from tests.fakes import steps;"
        f"count = itertools.count(); steps.report = lambda _: next(count) < {step} or os._exit(9);"
        "steps.Audit.listener = steps.report_changes; main()"
    )
    done = subprocess.run([sys.executable, "-Bc", script, *words], capture_output=True)
    assert done.returncode in (0, 9), done.stderr
    return bool(done.returncode)


def _fsync(fd, real=os.fsync):
    sys.audit("os.fsync", os.readlink(f"/proc/self/fd/{fd}"))
    real(fd)


os.fsync = _fsync
sys.addaudithook(lambda event, args: Audit.listener and Audit.listener(event, args))
