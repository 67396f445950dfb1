"""Reporting each step that a supervisor takes to the test, which may hold it up or fail it."""

import os
import socket

ADDRESS = "FAKE_STEPS"  # The variable with the path of the test's socket.


def report(step):
    """Return when the test lets the step go ahead, or raise the OSError that the test raised."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(os.environ[ADDRESS])
        sock.send(f"{os.getpid()} {step}".encode())
        if code := int(sock.recv(16) or 0):
            raise OSError(code, os.strerror(code))
