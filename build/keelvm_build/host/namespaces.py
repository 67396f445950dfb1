"""Whether this host gives mmdebstrap the namespaces in which it installs packages."""

import os

from . import tools
from .tools import BuildError

_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "true"]


def root_can_mount() -> bool:
    """In a container, it often cannot."""
    try:
        tools.run(["unshare", "--mount-proc", "--pid", "--uts", "--ipc", "--fork", "true"])
    except BuildError:
        return False
    return True


def check_user_ids() -> None:
    """Raise unless the caller is root, or gets a user namespace with all of Debian's ids."""
    if not os.geteuid():
        return
    for name in ("mmdebstrap", "newuidmap", "newgidmap", "setpriv"):
        tools.find(name)
    try:
        tools.run(["mmdebstrap", "--unshare-helper", *_AS_NOBODY])
    except BuildError as error:
        raise BuildError(
            "Debian images need user namespaces, and 65,536 ids for you in both /etc/subuid and "
            f"/etc/subgid (see usermod's --add-subuids and --add-subgids). {error}"
        ) from None


def check_temporary_folder() -> None:
    """Raise unless the new root, which mmdebstrap makes there, can run its programs."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    advice = "so Debian images cannot be built in it: set TMPDIR to another folder"
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise BuildError(f"{folder} is mounted noexec, {advice}")
    path = os.path.realpath(folder)
    while os.geteuid() and path != "/":
        if not os.stat(path).st_mode & 0o001:
            raise BuildError(f"{folder} is closed to your subordinate ids, {advice}")
        path = os.path.dirname(path)
