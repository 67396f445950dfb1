import os
import resource
import sys
from pathlib import Path

import anyio
import msgspec

from ..home.folders import Folder
from ..orders import Orders
from .running import Supervisor


async def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    os.ftruncate(0, 0)
    await Supervisor(Folder(Path.cwd()), orders).supervise()


anyio.run(main)
