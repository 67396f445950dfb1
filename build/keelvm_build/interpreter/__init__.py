"""The image of the code interpreter: the default one, with IPython's kernel and a server for it."""

import hashlib
import shutil
from contextlib import ExitStack
from pathlib import Path

from .. import cache, disks, runtime
from ..architectures import HOST, Arch
from ..host.files import stamp
from ..images import archives, bases, making
from ..images.tree import Tree

START = "/root/.jupyter/start-up.sh"  # Where templates that are made from E2B's own expect it.
READY = "curl --fail --silent --max-time 5 http://localhost:49999/health"

_HERE = Path(__file__).parent
_REQUIREMENTS = _HERE / "requirements.txt"
_SCRIPTS = ("server.py", "kernels.py", "startup.py")
_PACKAGES = "usr/local/lib/python3.13/dist-packages"
_START_SCRIPT = '#!/bin/sh\nexec python3 "${0%/*}/server.py"\n'


def version() -> str:
    files = [Path(__file__), _REQUIREMENTS, *(_HERE / name for name in _SCRIPTS)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def image(arch: Arch = HOST) -> Path:
    """The host fetches the wheels, so a guest needs no network for it."""
    base = making.base_image(bases.DEFAULT, arch)

    def build(into: Path) -> None:
        with ExitStack() as resources:
            _add_files(top := resources.enter_context(cache.scratch()), arch)
            archives.add_tar(tree := Tree(), archives.open_squashfs(base, resources))
            for folder in (_PACKAGES, Path(START).parent.relative_to("/")):
                tree.make_folder(str(folder))
                archives.add_folder(tree, top / folder, f"/{folder}")
            with disks.squashing(into / "image.sqfs") as pipe:
                tree.write(pipe)

    inputs = [version(), stamp(base)]
    return cache.entry(arch.entry("interpreter_image"), inputs, build) / "image.sqfs"


def _add_files(top: Path, arch: Arch) -> None:
    runtime.install_wheels(packages := top / _PACKAGES, ["--requirement", _REQUIREMENTS], arch)
    shutil.rmtree(packages / "bin")  # Its scripts name the host's Python.
    # An emulated guest would take minutes over this. A hash stays right whatever a file's time.
    options = ["-qq", "-s", str(top), "-p", "/", "--invalidation-mode", "checked-hash"]
    runtime.run_python(["-m", "compileall", *options, "-x", "/tests/|/_vendored/", packages])
    (start := top / START.lstrip("/")).parent.mkdir(parents=True)
    start.write_text(_START_SCRIPT)
    for name in _SCRIPTS:
        shutil.copyfile(_HERE / name, start.with_name(name))
    for path in top.rglob("*"):  # Whatever the umask.
        path.chmod(0o755 if path.stat().st_mode & 0o100 or path == start else 0o644)
