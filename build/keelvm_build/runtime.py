"""The runtime: one relocatable folder with CPython, glibc and just the modules that PID 1 uses."""

import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from . import cache, debian, programs
from .architectures import HOST, Arch
from .guest import stand_ins
from .host import tools

NAME = "keelvm"
FOLDER = f"/{NAME}"  # In the initramfs, and in a baked root.
LOADER = "ld.so"
PYTHON = "python"
# This file isolates the interpreter from its environment, and is its whole search path.
MARK = f"{PYTHON}._pth"
INIT = "initd.boot.init"
LAUNCHER = f"""\
#!{FOLDER}/{LOADER} {FOLDER}/{PYTHON}
import gc, time
began = time.clock_gettime(time.CLOCK_BOOTTIME)
gc.disable()
import bundle
bundle.load("{INIT}").main(began)
""".encode()
SERVICE = "initd.__main__"
_SERVICE_LAUNCHER = f"""\
#!{FOLDER}/{LOADER} {FOLDER}/{PYTHON}
import bundle
bundle.load("{SERVICE}").main()
"""

_HERE = Path(__file__).parent
_SCRIPTS = _HERE / "guest"
_REQUIREMENTS = _HERE / "guest-requirements.txt"
_PROGRAMS = (INIT, SERVICE, "initd.boot.nic")
# Our packages, and the files of each that the guest imports. Only these count in the cache's key.
_PACKAGES = {
    "initd": ["**/*.py"],
    "harness_loader": ["**/*.py"],
    "vsock_rpc": ["__init__.py", "wire/**/*.py", "disk/**/*.py"],
}
_LIBRARIES = ("libc.so.6", "libm.so.6", "libpthread.so.0", "libz.so.1", "libexpat.so.1")
# glibc would load these from a baked root before our first line, so our copy has them overwritten.
_ROOTS_PATHS = {
    LOADER: ["/etc/ld.so.preload", "/etc/ld.so.cache"],
    "libc.so.6": ["/usr/lib/locale", "/{libraries}/gconv"],
}


def folder(arch: Arch = HOST) -> Path:
    ours = [
        path
        for package in _package_folders()
        for pattern in _PACKAGES[package.name]
        for path in sorted(package.glob(pattern))
    ]
    recipe: list[str | Path] = [toolkit(arch).name, *(path.name for path in ours), *ours]
    recipe += [_public_roots(), *sorted(_SCRIPTS.glob("*.*"))]
    return cache.entry(arch.entry("runtime"), recipe, partial(_assemble, arch)) / NAME


def _assemble(arch: Arch, entry: Path) -> None:
    into = entry / NAME
    shutil.copytree(toolkit(arch) / "runtime", into)
    _bundle_programs(into / "lib", arch)
    (into / MARK).write_text("lib\n")
    shutil.copyfile(_public_roots(), into / "roots.pem")
    (into / "mnt").mkdir()
    (into / "initd").write_text(_SERVICE_LAUNCHER)
    for path in (into, *into.rglob("*")):
        path.chmod(0o755)  # Whatever the umask.
    Path(shutil.copyfile(_SCRIPTS / "keelvm.service", into / "keelvm.service")).chmod(0o644)


def _public_roots() -> Path:
    """Mozilla's, for an image that has none. Importing certifi would slow every start."""
    return _package_folders(["certifi"])[0] / "cacert.pem"


def _bundle_programs(into: Path, arch: Arch = HOST) -> None:
    if unknown := {*stand_ins.STAND_INS, *stand_ins.DEFERRED}.difference(_PROGRAMS):
        raise tools.BuildError(f"stand_ins.py lists programs that do not exist: {sorted(unknown)}")
    unused = set(stand_ins.ALWAYS)
    with tempfile.TemporaryDirectory() as ours:
        # Linked one by one, since their own folder may hold the host's versions of other packages.
        for package in _package_folders():
            Path(ours, package.name).symlink_to(package)
        for program in _PROGRAMS:
            imported = run_python(
                [_SCRIPTS / "collect.py", into, program, ours, toolkit(arch) / "wheels"], arch
            )
            unused -= set(imported.decode().split())
    if unused:
        raise tools.BuildError(f"stand_ins.py lists what no program imports: {sorted(unused)}")


def run_python(arguments: Sequence[tools.Argument], arch: Arch = HOST) -> bytes:
    """Run the guest's own interpreter, with its whole library, and return its output."""
    libraries, python = toolkit(arch) / "runtime", toolkit(arch) / "usr/bin/python3.13"
    emulator: list[tools.Argument] = []
    if arch.is_foreign:
        emulator = [programs.find(f"qemu-{arch.machine}"), "-cpu", arch.board.emulated_cpu]
    loader = (libraries / LOADER, "--library-path", libraries)
    return tools.run([*emulator, *loader, python, "-EBSs", *arguments], title=python.name)


def _package_folders(names: Iterable[str] = _PACKAGES) -> list[Path]:
    specs = [importlib.util.find_spec(name) for name in names]
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def toolkit(arch: Arch = HOST) -> Path:
    """The part that does not change with our code: the whole interpreter, and the wheels."""
    debs = debian.files(*debian.RUNTIME, arch=arch)

    def build(into: Path) -> None:
        debian.unpack(debs, into)
        _copy_binaries(into, into / "runtime", arch)
        (into / f"usr{arch.loader}").unlink()  # A link into the libraries.
        for unused in ("usr/share", arch.libraries):
            shutil.rmtree(into / unused)
        install_wheels(into / "wheels", ["--requirement", _REQUIREMENTS], arch)

    recipe: list[str | Path] = [*(deb.name for deb in debs), _REQUIREMENTS, Path(__file__)]
    return cache.entry(arch.entry("guest_Python"), recipe, build)


def _copy_binaries(root: Path, into: Path, arch: Arch) -> None:
    into.mkdir()
    libraries = root / arch.libraries
    shutil.copy(libraries / arch.loader_name, into / LOADER)
    for name in _LIBRARIES:
        shutil.copy(libraries / name, into / name)
    for name, paths in _ROOTS_PATHS.items():
        _overwrite_paths(into / name, [p.format(libraries=arch.libraries).encode() for p in paths])
    shutil.copy(root / "usr/bin/python3.13", into / PYTHON)
    # The old-style RPATH also holds for the libraries of extension modules.
    tools.run([programs.find("patchelf"), "--force-rpath", "--set-rpath", "$ORIGIN", into / PYTHON])


def _overwrite_paths(binary: Path, paths: Sequence[bytes]) -> None:
    code = binary.read_bytes()
    for path in paths:
        if path not in code:
            raise tools.BuildError(
                f"cannot patch {path.decode()} out of {binary.name}, which does not contain it. "
                "See what this glibc loads from the root, and update _ROOTS_PATHS in runtime.py"
            )
        code = code.replace(path, f"{FOLDER}/".encode().ljust(len(path), b"_"))
    binary.write_bytes(code)


def install_wheels(into: Path, wanted: Sequence[tools.Argument], arch: Arch = HOST) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", "--python-version=3.13", "--implementation=cp"]
    command += [f"--platform={tag}" for tag in arch.wheel_tags]
    tools.run([*command, "--target", into, *wanted])
