"""Argument types that jobs, files and tunnels share."""

import os

# A path, or a word of a command. It is sent as `os.fsencode` encodes it.
Text = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# USER or USER:GROUP, each a name or a number. None is the guest's default user for jobs.
User = str | int | None
