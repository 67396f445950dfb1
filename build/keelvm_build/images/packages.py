"""Root filesystems made of Debian's packages."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from .. import cache, debian
from ..architectures import HOST, Arch
from ..host import namespaces, tools
from ..host.tools import BuildError
from . import foreign
from .bases import Base

_TIDY = """set -e
# mmdebstrap copies these two from the machine that builds.
echo keelvm > "$1/etc/hostname"
rm -f "$1/etc/resolv.conf"
touch "$1/etc/resolv.conf"
"""
# One line: mmdebstrap repeats a failed hook, which would push the script's words out of the error.
# The script writes to a file, since a subordinate id may not open our pipe as /dev/stdout.
_RUN_SCRIPT = (
    'cd "$1" && chmod +x keelvm-setup && chroot . env HOME=/root /keelvm-setup >>keelvm-log 2>&1'
    " && rm keelvm-setup keelvm-log || { cat keelvm-log >&2; exit 1; }"
)
_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[\w.+~:-]+)?", re.ASCII)
_MAX_SCRIPT = 1 << 20


def install(
    tar: Path, base: Base, names: Sequence[str] = (), script: Path | None = None, arch: Arch = HOST
) -> None:
    """Write the base's root, with these packages added and the script run in it."""
    options = list(base.options)
    for name in names:
        if not _NAME.fullmatch(name):
            raise BuildError(f"{name!r} is not the name of a Debian package")
        options.append(f"--include={name}")
    copy = tar.with_name("setup")
    if script:
        copy.write_bytes(_read_script(script))
        place = foreign.SCRIPT if arch.is_foreign else shlex.quote(str(copy))
        options.append(f"--customize-hook=upload {place} /keelvm-setup")
        options.append(f"--customize-hook={_RUN_SCRIPT}")
    options += [*base.last_options, f"--customize-hook={_TIDY}"]
    if arch.is_foreign:
        foreign.bootstrap(options, tar, copy if script else None, arch)
        return
    cache.log.warning("installing Debian's packages")
    with tools.explained_by(namespaces.check_user_ids, namespaces.check_temporary_folder):
        debian.bootstrap(options, tar, mounts=True)


def _read_script(path: Path) -> bytes:
    try:
        with open(path, encoding="utf-8-sig") as file:  # Also turns CRLF into LF.
            text = file.read(_MAX_SCRIPT + 1)
    except UnicodeDecodeError as error:
        raise BuildError(f"{path}: save it as UTF-8 ({error})") from None
    if len(text) > _MAX_SCRIPT:
        raise BuildError(f"{path}: larger than 1 MiB")
    return (text if text.startswith("#!") else "#!/bin/bash -e\n" + text).encode()
