"""The initramfs: the runtime, the kernel's modules, e2fsck, and a launcher."""

import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import cache, debian, runtime
from .architectures import HOST, Arch

# Python starts before anything is mounted, and dies at once if it can get no random bytes.
_DEVICES = {"dev/console": (5, 1), "dev/null": (1, 3), "dev/urandom": (1, 9)}


def initramfs(modules: Sequence[Path], arch: Arch = HOST) -> Path:
    built = runtime.folder(arch)
    [e2fsck] = debian.files(debian.E2FSCK, arch=arch)

    def build(into: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            shutil.copytree(built, ours := root / runtime.NAME)
            (ours / f"lib/{runtime.SERVICE}.bundle").unlink()
            (ours / "modules").mkdir()
            for module in modules:
                shutil.copy(module, ours / "modules")
            with tempfile.TemporaryDirectory() as package:
                debian.unpack([e2fsck], Path(package))
                shutil.copy(Path(package, "usr/sbin/e2fsck.static"), ours / "e2fsck")
            (root / "init").write_bytes(runtime.LAUNCHER)
            pack(root, into / "initramfs")

    recipe: list[str | Path] = [*(f"{m.parent.name}/{m.name}" for m in modules), e2fsck.name]
    recipe += [built.parent.name, Path(__file__)]
    return cache.entry(arch.entry("initramfs"), recipe, build) / "initramfs"


def _entries(root: Path) -> Iterator[tuple[str, int, bytes, tuple[int, int]]]:
    for path in sorted(root.rglob("*")):
        name = str(path.relative_to(root))
        if path.is_dir():
            yield name, stat.S_IFDIR | 0o755, b"", (0, 0)
        else:
            yield name, stat.S_IFREG | 0o555, path.read_bytes(), (0, 0)
    yield "dev", stat.S_IFDIR | 0o755, b"", (0, 0)
    for name, numbers in _DEVICES.items():
        yield name, stat.S_IFCHR | 0o600, b"", numbers
    yield "TRAILER!!!", 0, b"", (0, 0)


def pack(root: Path, target: Path) -> None:
    """As cpio's "newc" format. Writing it ourselves gives device nodes without being root.

    It is not compressed: the kernel would take longer to unpack it than to read it.
    """
    with open(target, "wb") as file:
        for inode, (name, mode, data, device) in enumerate(_entries(root), 1):
            fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name) + 1, 0)
            header = b"070701" + b"".join(b"%08x" % field for field in fields)
            for part in (header + name.encode() + b"\0", data):
                file.write(part + b"\0" * (-len(part) % 4))
