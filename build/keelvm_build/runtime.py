"""The runtime: one relocatable folder with CPython, glibc and just the modules that PID 1 uses."""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

from . import cache, debian, tools

LOADER = "ld.so"
PYTHON = "python"

_HERE = Path(__file__).parent
_REQUIREMENTS = _HERE / "guest-requirements.txt"
_PACKAGES = ("initd", "harness_loader", "vsock_rpc")
_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libz.so.1", "libexpat.so.1")
# These are imported for features that PID 1 never uses. The real ones would load OpenSSL and
# other libraries, and run the root's ldconfig to look for one.
_STAND_INS = {
    "ssl.py": "",
    "ctypes/__init__.py": "",
    "ctypes/util.py": "def find_library(name): return None",
    **dict.fromkeys(["_hashlib.py", "_uuid.py", "bz2.py", "lzma.py"], "raise ImportError"),
}


def inputs() -> list[str | Path]:
    """All that `assemble` depends on."""
    sources = [path for package in _package_folders() for path in sorted(package.rglob("*.py"))]
    ours = [path for path in sources if path.parent.name != "client"]
    return [_toolkit().name, *(path.name for path in ours), *ours, _HERE / "collect.py"]


def assemble(into: Path) -> None:
    toolkit = _toolkit()
    shutil.copytree(toolkit / "runtime", into)
    with tempfile.TemporaryDirectory() as ours:
        # Linked one by one, since their own folder may hold the host's versions of other packages.
        for package in _package_folders():
            Path(ours, package.name).symlink_to(package)
        loader = (toolkit / "runtime" / LOADER, "--library-path", toolkit / "runtime")
        python = (toolkit / "usr/bin/python3.13", "-IBS")
        search = (ours, toolkit / "stand-ins", toolkit / "wheels")
        tools.run([*loader, *python, _HERE / "collect.py", into / "lib", *search])
    # This file isolates the interpreter from its environment, and is its whole search path.
    (into / f"{PYTHON}._pth").write_text("lib\n")


def _package_folders() -> list[Path]:
    specs = [importlib.util.find_spec(name) for name in _PACKAGES]
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def _toolkit() -> Path:
    """The part that does not change with our code: the whole interpreter, and the wheels."""
    debs = debian.files(*debian.RUNTIME)

    def build(into: Path) -> None:
        debian.unpack(debs, into)
        _copy_binaries(into, into / "runtime")
        for unused in ("usr/share", "usr/lib/x86_64-linux-gnu", "usr/lib64"):
            shutil.rmtree(into / unused)
        for name, text in _STAND_INS.items():
            (into / "stand-ins" / name).parent.mkdir(parents=True, exist_ok=True)
            (into / "stand-ins" / name).write_text(text)
        _install_wheels(into / "wheels")

    recipe: list[str | Path] = [*(deb.name for deb in debs), _REQUIREMENTS, Path(__file__)]
    return cache.entry("guest_Python", recipe, build)


def _copy_binaries(root: Path, into: Path) -> None:
    into.mkdir()
    libraries = root / "usr/lib/x86_64-linux-gnu"
    shutil.copy(libraries / "ld-linux-x86-64.so.2", into / LOADER)
    for name in _LIBRARIES:
        shutil.copy(libraries / name, into / name)
    shutil.copy(root / "usr/bin/python3.13", into / PYTHON)
    # The old-style RPATH also holds for the libraries of extension modules.
    tools.run(["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", into / PYTHON])


def _install_wheels(into: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", "--python-version=3.13", "--implementation=cp"]
    command += ["--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    tools.run([*command, "--target", into, "--requirement", _REQUIREMENTS])
