import gc

gc.disable()  # Importing makes no garbage, and each start waits for it.

import anyio

from .process.running import main

anyio.run(main)
