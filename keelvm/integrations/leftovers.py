"""Removing a program's sandboxes and snapshots when it ends, also if it is killed.

A process of its own does that. It reads their names from a pipe, until the pipe is closed.
"""

import atexit
import subprocess
import sys
from functools import cache
from typing import Any, Literal

from keelvm import NoSuchSandbox, NoSuchSnapshot, Sandbox, SandboxError


def note(
    host: str | None, kind: Literal["sandbox", "snapshot"], name: str, *, is_there: bool
) -> None:
    """`host` is as for `find_host`."""
    pipe = _watcher(host).stdin
    assert pipe
    pipe.write(f"{'+' if is_there else '-'} {kind} {name}\n".encode())


@cache
def find_host(given: str | None) -> Any:
    """From a server's URL, `ray`, or `ray:ADDRESS`. None is $KEELVM_HOST, or else this machine."""
    if not given or given.partition(":")[0] != "ray":
        return given
    from .ray import Cluster

    return Cluster(given.partition(":")[2] or None).host


@cache
def _watcher(host: str | None) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", __name__, *([] if host is None else [host])]
    process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
    atexit.register(process.communicate)
    return process


def _main(given: str | None = None) -> None:
    left = set()
    for line in sys.stdin:
        sign, kind, name = line.split()
        left.add((kind, name)) if sign == "+" else left.discard((kind, name))
    for kind, name in sorted(left):
        try:
            if kind == "sandbox":
                Sandbox.connect(name, stopped_ok=True, host=find_host(given)).remove()
            else:
                Sandbox.remove_snapshot(name, host=find_host(given))
        except (NoSuchSandbox, NoSuchSnapshot):
            pass
        except (SandboxError, OSError) as error:
            print(f"keelvm: the {kind} {name} is left: {error}", file=sys.stderr)


if __name__ == "__main__":
    _main(*sys.argv[1:])
