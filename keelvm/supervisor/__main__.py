import gc

gc.disable()  # Importing makes no garbage, and the first start waits for it.

from .process.forking import serve

serve()
