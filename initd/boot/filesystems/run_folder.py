"""What an image has in /run, which the tmpfs there would hide."""

import os
import stat

from ... import console
from ...linux import syscalls

_MAX_COPIED = 1 << 20
_OURS = ("/run/keelvm", "/run/systemd")  # Programs take the second to say what they run under.


def copy(source: str, target: str = "/run") -> None:
    """Copy a folder's content, with owners and modes. A large file is mounted, to spare memory."""
    for name in os.listdir(source):
        if f"{target}/{name}" in _OURS:
            continue
        try:
            _copy(f"{source}/{name}", f"{target}/{name}")
        except (OSError, RecursionError) as error:
            console.log(f"the image's {target}/{name} is left out: {error}")


def _copy(source: str, target: str) -> None:
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode):
        if os.path.ismount(target):
            return copy(source, target)
        os.mkdir(target)
        copy(source, target)
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISFIFO(status.st_mode):
        os.mkfifo(target)
    elif stat.S_ISREG(status.st_mode):
        with open(source, "rb") as old, open(target, "xb") as new:
            if status.st_size > _MAX_COPIED:
                return syscalls.mount(source, target, flags=syscalls.MS_BIND)
            new.write(old.read())
    else:
        return None
    os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, stat.S_IMODE(status.st_mode))
    return None
