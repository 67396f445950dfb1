"""Send each line of standard input to an agent in a sandbox that stops when it is idle."""

import argparse
import codecs
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import model

from keelvm import Sandbox, SandboxError

HERE = Path(__file__).parent


def wake(name: str, options: dict[str, Any]) -> Sandbox:
    """Join the sandbox, or boot it if it has stopped."""
    began = time.monotonic()
    box = Sandbox.start(name, exist_ok=True, wait=True, **options)
    ready, info = time.monotonic() - began, box.info()
    if (before_kernel := time.monotonic() - began - info.uptime) > 0:
        init, rpc = (before_kernel + info.timeline[step] for step in ("init", "listening"))
        print(f"[booted: init {init:.1f} s, RPC {rpc:.1f} s, harness ready {ready:.1f} s]")
    return box


def send(box: Sandbox, message: str) -> None:
    with box.open_tunnel(7000) as tunnel:
        tunnel.send(message.encode())
        tunnel.send_eof()
        for text in codecs.iterdecode(iter(tunnel.receive, b""), "utf-8", "replace"):
            # Without control characters, so that the agent cannot steer the terminal.
            print("".join(c for c in text if c.isprintable() or c in "\n\t"), end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="agent-box")
    parser.add_argument("--idle-timeout", default="30s")
    parser.add_argument("--kernel", default="debian")
    parser.add_argument("--api", nargs=2, metavar=("HOST", "MODEL"), help="Its key is $API_KEY.")
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        disk = scratch / "agent.sqfs"
        subprocess.run(["keelvm", "build", "harness", HERE / "harness", "-o", disk], check=True)
        host, name = given.api or (model.HOST, "stand-in")
        options = {
            "kernel": given.kernel,
            "warm": False,  # So that the first start, too, has a boot to time.
            "harnesses": [disk],
            "harness_env": {"agent": {"API_HOST": host, "MODEL": name}},
            "allow": [host if given.api else stack.enter_context(model.serve(scratch))],
            "secrets": {f"API_KEY@{host}": None if given.api else model.KEY},
            "idle_timeout": given.idle_timeout,
        }
        stack.callback(stop, given.name)  # Its rule leads to our stand-in, which ends with us.
        for line in filter(None, map(str.strip, sys.stdin)):
            box = wake(given.name, options)
            send(box, line)
            box.close()


def stop(name: str) -> None:
    if any(info.name == name for info in Sandbox.list()):
        Sandbox.connect(name, stopped_ok=True).stop()


try:
    main()
except SandboxError as error:
    sys.exit(str(error))
