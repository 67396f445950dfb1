"""What can be timed without emulation."""

import socket
import subprocess
import sys
from functools import partial

from keelvm import Sandbox
from keelvm_build import runtime
from qemu_tests.benchmarks.report import clocked
from tests.support import keelvm

# The services on a Unix socket, as a plain service. Nothing of `initd.boot` is called.
SERVE = f"""
import gc; gc.disable()
import bundle; bundle.load({runtime.INIT!r})
import socket, sys, trio
from initd.services import Machine, serve
trio.run(serve, Machine(), socket.socket(fileno=int(sys.argv[1])))
"""
# The stock modules from cached bytecode, spared only the libraries that this Python lacks.
IMPORT = """
import gc; gc.disable()
import os, sys
for name in ("ssl", "ctypes", "ctypes.util"):
    sys.modules[name] = sys
sys.util, sys.find_library, sys.dont_write_bytecode = sys, lambda name: None, False
sys.pycache_prefix, sys.path[0] = sys.argv[1:]
import trio, msgspec
os._exit(0)
"""
LIBRARIES = "import click, msgspec, anyio._backends._asyncio"


def native(report, scratch):
    python = [runtime.folder() / runtime.LOADER, runtime.folder() / runtime.PYTHON]
    services = []

    def listen():
        with socket.create_server(str(scratch / "s"), family=socket.AF_UNIX) as listener:
            words = [*python, "-c", SERVE, str(listener.fileno())]
            services.append(subprocess.Popen(words, pass_fds=[listener.fileno()]))
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(str(scratch / "s"))
                assert sock.recv(1)

    def tidy():
        (scratch / "s").unlink(missing_ok=True)
        while services:
            services[-1].kill()
            services.pop().wait()

    imports = partial(runtime.run_python, ["-c", IMPORT, scratch, runtime.toolkit() / "wheels"])
    imports()
    contenders = {
        "importing trio and msgspec": clocked(imports),
        "start to listening": clocked(listen),
    }
    floor, ours = report.race("The guest's runtime, natively", contenders, 21, tidy).values()
    tidy()
    report.target("Start to listening, over the imports", ours / floor, most=1.3)

    with Sandbox.start() as box:
        contenders = {
            "the call alone": clocked(lambda: box.run(["true"], check=True)),
            "keelvm exec": clocked(lambda: keelvm("exec", box.name, "--", "true", check=True)),
            "Python with click, msgspec and anyio": clocked(
                lambda: subprocess.run([sys.executable, "-c", LIBRARIES], check=True)
            ),
        }
        report.race("The command line", contenders, 21)
