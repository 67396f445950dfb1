import gc

gc.disable()  # Importing makes no garbage, and each start waits for it.

import os
import resource
import sys
from pathlib import Path

import anyio
import msgspec

from ..home import records
from ..home.folders import Folder
from ..orders import Orders
from .running import Supervisor


async def main() -> None:
    gc.freeze()
    gc.enable()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    os.ftruncate(0, 0)
    folder = Folder(Path.cwd())
    records.save(folder.pid_file, os.getpid())  # Our starter may have been killed before it could.
    await Supervisor(folder, orders).supervise()


anyio.run(main)
