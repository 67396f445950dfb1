"""Messages for whoever reads the console."""

import os
import traceback
from contextlib import suppress


def log(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"keelvm: {message}\n".encode(errors="backslashreplace"))


def log_bug(error: BaseException) -> None:
    """Show a bug of ours. Source lines are left out: they would be read from the guest's root."""
    places = [
        f"  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    log("\n".join([f"internal error: {error!r}", *places]))
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            log_bug(inner)
