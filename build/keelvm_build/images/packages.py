"""Root filesystems made of Debian's packages.

The host downloads them into a repository of their own. mmdebstrap installs them from there: on the
host if it can, and otherwise in a guest.
"""

import hashlib
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import cache, debian, programs
from ..architectures import HOST, Arch
from ..debian.sources import without_login
from ..host import tools
from ..host.tools import BuildError
from . import guest_build
from .bases import Base

if TYPE_CHECKING:
    from ..debian.index import Index

_TIDY = """set -e
# mmdebstrap copies these two from the machine that builds.
echo keelvm > "$1/etc/hostname"
rm -f "$1/etc/resolv.conf"
touch "$1/etc/resolv.conf"
"""
# One line: mmdebstrap repeats a failed hook, which would push the script's words out of the error.
# The script writes to a file, since a subordinate id may not open our pipe as /dev/stdout.
_RUN_SCRIPT = (
    'cd "$1" && chmod +x keelvm-setup && { chroot . apt-get update -qq >keelvm-log 2>&1;'
    " chroot . env HOME=/root /keelvm-setup >>keelvm-log 2>&1; }"
    " && rm keelvm-setup keelvm-log || { cat keelvm-log >&2; exit 1; }"
)
_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[\w.+~:-]+)?", re.ASCII)
_MAX_SCRIPT = 1 << 20
_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "true"]


def install(
    tar: Path, base: Base, names: Sequence[str] = (), script: Path | None = None, arch: Arch = HOST
) -> None:
    """Write the base's root, with these packages added and the script run in it."""
    if odd := [name for name in names if not _NAME.fullmatch(name)]:
        raise BuildError(f"{odd[0]!r} is not the name of a Debian package")
    code = _read_script(script) if script else None
    index = debian.read_index(arch)
    is_native = not (arch.is_foreign or native_problem())
    # Subordinate ids may be shut out of the cache.
    with tempfile.TemporaryDirectory() if is_native else cache.scratch() as name:
        (inputs := Path(name)).chmod(0o755)
        place = str(inputs) if is_native else guest_build.INPUTS
        options = [*base.options, *(f"--include={name}" for name in names)]
        _fill_repository(index, options, inputs)
        options += _hooks(index, base, code, inputs, place)
        for file in inputs.iterdir():
            file.chmod(0o644)
        source = f"deb [trusted=yes] copy://{place} ./"
        env = _proxy_variables(index)
        if is_native:
            cache.log.warning("installing Debian's packages")
            command = [*_mmdebstrap(), *options, debian.SUITE, str(tar), source]
            tools.run(command, env=env, title="mmdebstrap")
        else:
            words = [*options, debian.SUITE, "-", source]
            guest_build.bootstrap(words, env, index, inputs, tar, arch, has_network=bool(code))


def native_problem() -> str:
    """Why this host cannot install packages itself. Empty if it can."""
    if not (program := programs.on_host("mmdebstrap")) or not programs.on_host("apt-get"):
        return "this host has no mmdebstrap"
    version = re.search(rb"(\d+)\.(\d+)", tools.run([program, "--version"], fine=range(256)))
    if not version or (int(version[1]), int(version[2])) < (1, 3):
        return f"{program} is not version 1.3 or later"
    if os.geteuid() and not programs.works([program, "--unshare-helper", *_AS_NOBODY]):
        return "you have no user namespace with 65,536 subordinate ids"
    folder = Path(tempfile.gettempdir()).resolve()
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return f"{folder} is mounted noexec"
    is_closed = os.geteuid() and not all(
        p.stat().st_mode & 0o001 for p in (folder, *folder.parents)
    )
    if is_closed or not re.fullmatch(r"[\w./-]+", str(folder), re.ASCII):
        return f"apt cannot read from {folder}"
    return ""


def _mmdebstrap() -> list[str]:
    """The command for mmdebstrap. It mounts in a namespace, so that a kill leaves no mount."""
    program = str(programs.on_host("mmdebstrap"))
    if os.geteuid():
        return [program, "--skip=chroot/mount/sys"]
    if programs.root_can_mount():
        # Root's mounts would propagate out of mmdebstrap's own namespace.
        unshare = tools.words([programs.find("unshare"), "--mount"])
        return [*unshare, program, "--mode=unshare", "--skip=chroot/mount/sys"]
    return [program, "--skip=chroot/mount"]  # As root, it still makes the device nodes.


def _fill_repository(index: "Index", options: Sequence[str], into: Path) -> None:
    included = (o.removeprefix("--include=") for o in options if o.startswith("--include="))
    names = [name for names in included for name in names.split(",")]
    wanted = index.closure([*index.essential(), "apt", *names])
    debian.fetch(wanted, into)
    moved = (re.sub(r"(?m)^Filename: .*/", "Filename: ./", one.text) for one in wanted)
    (into / "Packages").write_bytes(listed := "".join(f"{text}\n\n" for text in moved).encode())
    # mmdebstrap takes the essential packages only from the suite that it is given.
    (into / "Release").write_text(
        f"Codename: {debian.SUITE}\nDate: Thu, 01 Jan 1970 00:00:01 UTC\n"
        f"SHA256:\n {hashlib.sha256(listed).hexdigest()} {len(listed)} Packages\n"
    )


def _hooks(index: "Index", base: Base, script: bytes | None, inputs: Path, place: str) -> list[str]:
    """The new root gets the real sources, and keeps no mirror's password."""

    def upload(name: str, content: bytes, target: str) -> str:
        (inputs / name).write_bytes(content)
        return f"upload {shlex.quote(f'{place}/{name}')} {target}"

    def sources(name: str, lines: Sequence[str]) -> str:
        return upload(
            name, "".join(f"{line}\n" for line in lines).encode(), "/etc/apt/sources.list"
        )

    hooks = []
    if script:
        lines = [*map(guest_build.behind_nat if place == guest_build.INPUTS else str, index.lines)]
        hooks += [sources("first.list", lines), upload("setup", script, "/keelvm-setup")]
        hooks.append(_RUN_SCRIPT)
    hooks.append(sources("last.list", [*map(without_login, index.lines)]))
    own = [f"--customize-hook={hook}" for hook in hooks]
    return [*own, *base.last_options, f"--customize-hook={_TIDY}"]


def _proxy_variables(index: "Index") -> dict[str, str]:
    """For a set-up script."""
    from urllib.request import getproxies  # Both are slow to import.

    from ..debian.transfer import proxy_for

    found = {f"{kind}_proxy": url for kind, url in getproxies().items()}
    proxy = proxy_for(url := index.lines[0].split()[1])
    return found | ({f"{url.partition(':')[0]}_proxy": proxy} if proxy else {})


def _read_script(path: Path) -> bytes:
    try:
        with open(path, encoding="utf-8-sig") as file:  # Also turns CRLF into LF.
            text = file.read(_MAX_SCRIPT + 1)
    except UnicodeDecodeError as error:
        raise BuildError(f"{path}: save it as UTF-8 ({error})") from None
    if len(text) > _MAX_SCRIPT:
        raise BuildError(f"{path}: larger than 1 MiB")
    return (text if text.startswith("#!") else "#!/bin/bash -e\n" + text).encode()
