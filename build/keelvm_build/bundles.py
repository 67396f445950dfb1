"""Our own copies of Debian's programs, each with its libraries and its loader.

A link in the cache leads to a package's present copy. Its time is that of the last check for
updates. An update is a new copy beside the old one, so it disturbs nothing that runs.
"""

import fcntl
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from . import cache, debian
from .architectures import HOST
from .host import locks
from .host.tools import BuildError, Program

CHECK_AFTER = 7 * 86400
STALE = 30 * 86400

_RETRY_AFTER = 3600
_PROGRAMS = ("usr/bin", "usr/sbin", "usr/libexec")
_FIRMWARE = ("usr/share/qemu", "usr/share/seabios")
_KEPT = tuple(f"{folder}/" for folder in (*_PROGRAMS, *_FIRMWARE, HOST.libraries))
_UNUSED = ("/gconv/", "/qemu/dtb/", "/qemu/openbios", "/qemu/skiboot")
_NEEDED = ("lib", "zlib", "seabios", "qemu-system-data")  # Of what a package depends on.


def program(package: str, name: str) -> Program:
    """This downloads the package if need be."""
    top = folder(package)
    path = next(path for place in _PROGRAMS if (path := top / place / name).exists())
    libraries = top / HOST.libraries
    if {*":;"} & {*str(libraries)}:
        raise BuildError(f"no program can run from {top}: take ':' and ';' out of KEELVM_CACHE")
    loader: tuple[str, ...] = (
        str(libraries / HOST.loader_name),
        "--inhibit-cache",
        "--library-path",
    )
    loader += (str(libraries),)
    firmware = [top / place for place in _FIRMWARE if name.startswith("qemu-system")]
    return Program(str(path), loader, tuple(word for one in firmware for word in ("-L", str(one))))


def folder(package: str) -> Path:
    if not (link := _link(package)).exists():
        update(package, only_if_missing=True)
    with suppress(OSError):  # For a prune, which keeps the copy that was used last.
        os.utime(link)
    return link.resolve()


def age(package: str) -> float | None:
    """Seconds since the last check for updates. None if we have no copy."""
    link = _link(package)
    return max(0.0, time.time() - link.lstat().st_mtime) if link.exists() else None


def every() -> list[str]:
    return sorted(link.name for link in _link("").glob("[!.]*") if link.exists())


def update(package: str, *, only_if_missing: bool = False) -> None:
    (link := _link(package)).parent.mkdir(parents=True, exist_ok=True)
    with locks.locked(link.with_name(f".{package}.lock")):
        if only_if_missing and link.exists():
            return
        if not (index := debian.read_index()).has_security_fixes and link.exists():
            cache.log.warning("%s is not updated from a mirror with no security fixes", package)
            return
        wanted = index.closure([package], lambda name: name.startswith(_NEEDED))

        def build(into: Path) -> None:
            cache.log.warning("fetching Debian's %s into the cache", package)
            debian.extract(wanted, into, _is_kept)

        names = sorted(one.file_name for one in wanted)
        copy = cache.entry(f"own_{package}", names, build, quiet=True)
        (draft := link.with_name(f".{package}.draft")).unlink(missing_ok=True)
        draft.symlink_to(f"../{copy.name}")
        draft.replace(link)


def keep_fresh(package: str) -> None:
    """Start a check for updates if one is due, and do not wait for it."""
    if (seconds := age(package) or 0) < CHECK_AFTER:
        return
    messages = _link(f".{package}.messages")
    if seconds > STALE:
        said = messages.read_text(errors="replace").strip()[-300:] if messages.exists() else ""
        cache.log.warning(
            "keelvm's copy of %s has had no update for %d days: run `keelvm prune --refresh`%s",
            *(package, seconds // 86400, said and f". The last try said: {said}"),
        )
    with suppress(OSError), locks.locked(messages.parent, mode=fcntl.LOCK_EX | fcntl.LOCK_NB):
        if messages.exists() and 0 <= time.time() - messages.stat().st_mtime < _RETRY_AFTER:
            return
        with open(messages, "wb") as output:
            command = [sys.executable, "-P", "-m", __name__, package]
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            helper = subprocess.Popen(command, start_new_session=True, **streams)  # type: ignore[call-overload]
        threading.Thread(target=helper.wait, daemon=True).start()


def _link(package: str) -> Path:
    return cache.folder() / "programs" / package


def _is_kept(path: str) -> bool:
    return path.startswith(_KEPT) and not any(part in path for part in _UNUSED)


if __name__ == "__main__":
    try:
        update(sys.argv[1])
    except (BuildError, OSError) as error:
        sys.exit(str(error))
