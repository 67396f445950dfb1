"""The `mounts` option: HOST:GUEST[:OPTIONS], a folder of the host that the guest sees live."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from keelvm_build.host import files

from ..errors import NotOffered, SandboxError

MAX_MOUNTS = 8
MAX_GUEST_BYTES = 700  # For all paths together. They go twice into a kernel command line of 2,048.

_FORM = re.compile(r"([^\0]+):(/[^:\0]*)(?::([^:/]*))?")
_ID = re.compile(r"(uid|gid)=([0-9]{1,9})")


class Mount(NamedTuple):
    host: str
    guest: str
    access: str | None = None  # "ro" or "rw", if it says. Only "rw" lets the guest write.
    uid: int | None = None  # The owner that the guest sees. None is the sandbox's user.
    gid: int | None = None

    @property
    def is_writable(self) -> bool:
        return self.access == "rw"

    def __str__(self) -> str:
        ids = {"uid": self.uid, "gid": self.gid}
        words = [self.access] if self.access else []
        words += [f"{k}={v}" for k, v in ids.items() if v is not None]
        return ":".join([self.host, self.guest, *([",".join(words)] if words else [])])


def parse(text: str) -> Mount:
    if not (isinstance(text, str) and (found := _FORM.fullmatch(text.strip()))):
        raise SandboxError(f"a mount is HOST:GUEST[:rw], with an absolute GUEST: {text!r}")
    mount = Mount(found[1], posixpath.normpath("/" + found[2].lstrip("/")))
    for word in filter(None, (found[3] or "").split(",")):
        if word in ("ro", "rw"):
            mount = mount._replace(access="ro" if mount.access == "ro" else word)
        elif owner := _ID.fullmatch(word):
            mount = mount._replace(**{owner[1]: int(owner[2])})  # type: ignore[arg-type]
        else:
            raise SandboxError(f"a mount's options are ro, rw, uid=N and gid=N, and not {word!r}")
    return mount


def to_stored(texts: Iterable[str]) -> list[str]:
    """The mounts as stored: with real paths on the host, and each before those inside it."""
    mounts = sorted((_checked(parse(text)) for text in texts), key=lambda mount: mount.guest)
    targets = [mount.guest for mount in mounts]
    if len(mounts) > MAX_MOUNTS:
        raise SandboxError(f"a sandbox takes up to {MAX_MOUNTS} mounts")
    if twice := next((path for path in targets if targets.count(path) > 1), None):
        raise SandboxError(f"two folders are mounted at {twice}")
    if len("".join(targets).encode()) > MAX_GUEST_BYTES:
        raise SandboxError(f"the mounts' paths in the guest take over {MAX_GUEST_BYTES} bytes")
    return list(map(str, mounts))


def within(wanted: list[str], offered: list[str]) -> list[str]:
    """Allow only the very folders on offer: a guest could put a link below one of them."""
    for mount in map(parse, wanted):
        own = [one for one in map(parse, offered) if Path(one.host) == Path(mount.host)]
        if not any(one.is_writable or not mount.is_writable for one in own):
            fix = " as writable: leave out rw" * bool(own)
            raise NotOffered(f"the server's --mount does not offer {mount.host[:200]!r}{fix}")
    return wanted


def locate(text: str, find: Callable[[str], Path]) -> str:
    mount = parse(text)
    return str(mount._replace(host=str(find(mount.host))))


def check_unmoved(mount: Mount) -> None:
    """A guest that can write above the folder could put a link to any other in its place."""
    if os.path.realpath(mount.host) != mount.host or not os.path.isdir(mount.host):
        raise SandboxError(
            f"the mounted folder {mount.host} is gone, or has become a link: "
            "give the mounts again, or start without them by -v none (mounts=[])"
        )


def cannot(action: str) -> SandboxError:
    instead = "copy the folder in instead, with `keelvm cp` or `files.upload`"
    return SandboxError(f"a sandbox with a mounted folder cannot {action}: {instead}")


def _checked(mount: Mount) -> Mount:
    from harness_loader.manifest import HarnessError, check_mount_point  # Slow to import.

    host = os.path.realpath(os.path.expanduser(mount.host))
    if not os.path.isdir(host):
        what = "is not a folder" if os.path.exists(host) else "does not exist"
        raise SandboxError(f"cannot mount {mount.host}: it {what}")
    if not (host + mount.guest).isprintable():
        raise SandboxError(f"a mount's paths must be one line of UTF-8: {str(mount)!r}")
    try:
        check_mount_point(mount.guest)
    except HarnessError:
        raise SandboxError(f"a mount would hide {mount.guest}: use one such as /work") from None
    if mount.is_writable:
        _check_writable(host)
    return mount._replace(host=host)


def _check_writable(folder: str) -> None:
    """A guest that could write to these would soon run its own code on the host."""
    ours = {"KEELVM_HOME": files.home_folder(), "keelvm's cache": files.cache_folder()}
    for title, path in {"your home": Path.home(), **ours}.items():
        holds = path.resolve().is_relative_to(folder)
        if holds or (title in ours and Path(folder).is_relative_to(path.resolve())):
            raise SandboxError(
                f"{folder} {'holds' if holds else 'lies in'} {title}, so a guest may not write to "
                "it: leave out rw, or mount a folder that has only the guest's work"
            )
