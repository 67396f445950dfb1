"""The plain service. It serves the same calls as PID 1, and leaves the machine alone."""

import argparse
import gc
import os
import resource
import socket
from contextlib import ExitStack

import trio

from .linux import syscalls
from .machine import Machine
from .rpc import listening
from .services import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="initd", description=__doc__)
    parser.add_argument("--listen", required=True, metavar="unix:PATH|vsock:PORT")
    grace = Machine().owner_grace
    parser.add_argument("--owner-grace", type=float, default=grace, metavar="SECONDS")
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    syscalls.become_subreaper()
    gc.freeze()  # Or each collection that the server asks for would walk all of the imports.
    scheme, _, place = options.listen.partition(":")
    with ExitStack() as stack:
        try:
            if scheme == "unix" and place:
                listener = stack.enter_context(_on_path(place))
                stack.callback(os.unlink, place)
            elif scheme == "vsock" and place.isascii() and place.isdigit():
                listener = stack.enter_context(listening.on_vsock(int(place)))
            else:
                parser.error(f"--listen takes unix:PATH or vsock:PORT, not {options.listen!r}")
        except (OSError, OverflowError) as error:
            parser.error(f"cannot listen on {options.listen}: {error}")
        trio.run(serve, Machine(owner_grace=options.owner_grace), listener)


def _on_path(path: str) -> socket.socket:
    os.umask(0o177)  # Whoever can connect can run anything as us.
    try:
        return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    finally:
        os.umask(0o022)


if __name__ == "__main__":
    main()
