"""The plain service: `python -m initd --listen unix:PATH`. It leaves the machine alone."""

import argparse
import os
import resource
import socket

import trio

from . import linux
from .machine import Machine
from .services import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m initd", description=__doc__)
    parser.add_argument("--listen", required=True, metavar="unix:PATH")
    parser.add_argument(
        "--owner-grace", type=float, default=Machine().owner_grace, metavar="SECONDS"
    )
    options = parser.parse_args()
    scheme, _, path = options.listen.partition(":")
    if scheme != "unix" or not path:
        parser.error(f"--listen takes unix:PATH, not {options.listen!r}")

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    linux.become_subreaper()
    with socket.socket(socket.AF_UNIX) as listener:
        os.umask(0o177)  # Whoever can connect can run anything as us.
        try:
            listener.bind(path)
        except OSError as error:
            parser.error(f"cannot listen on {path}: {error}")
        os.umask(0o022)
        listener.listen(socket.SOMAXCONN)
        try:
            trio.run(serve, Machine(owner_grace=options.owner_grace), listener)
        finally:
            os.unlink(path)


if __name__ == "__main__":
    main()
