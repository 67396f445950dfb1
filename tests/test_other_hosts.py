"""The builder and `doctor` with older or missing tools, a mirror, and an old cache."""

import gzip
import lzma
import os
import shutil
import struct
import time
from types import SimpleNamespace

import pytest

from keelvm.cli.commands import doctor
from keelvm.home import prune
from keelvm_build import accel, bundles, cache, debian, programs, qemu
from keelvm_build.architectures import AMD64
from keelvm_build.host import sparse
from keelvm_build.host.tools import BuildError, Program
from keelvm_build.images import bases, making, packages
from keelvm_build.images.making import Recipe
from keelvm_build.kernels import kernel, tuned
from tests.images import entry, tool, write_tar


@pytest.fixture(autouse=True)
def empty_folders(tmp_path, monkeypatch):
    monkeypatch.delenv(programs.OWN, raising=False)
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))


@pytest.fixture
def replace(tmp_path, monkeypatch):
    """Put a script in place of a program, which it finds in $real."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def replace(name, script):
        real = shutil.which(name, path="/usr/bin:/usr/sbin:/bin:/sbin")
        (folder / name).write_text(f"#!/bin/sh\nreal={real}\n{script}\n")
        (folder / name).chmod(0o755)

    return replace


def test_an_old_or_foreign_program_gives_way_to_our_own(tmp_path, replace, monkeypatch):
    monkeypatch.setattr(bundles, "program", lambda package, name: Program(f"our {name}"))
    assert programs.find("mke2fs").path.endswith("sbin/mke2fs")
    replace("mke2fs", "echo 'mke2fs 1.46.5 (30-Dec-2021)' >&2")
    replace("setpriv", "echo 'BusyBox v3.37.0 multi-call binary.' >&2; exit 1")
    replace("mksquashfs", '[ "$1" = -version ] && exec $real -version')
    replace("qemu-system-x86_64", "echo QEMU emulator version 6.2.0")
    for name in ("mke2fs", "resize2fs", "setpriv", "mksquashfs"):
        assert programs.find(name).path == f"our {name}"
    assert qemu.find(AMD64).path == "our qemu-system-x86_64"


def test_a_copy_keeps_holes_makes_new_ones_and_runs_no_cp(tmp_path, replace):
    replace("cp", "exit 1")
    with open(source := tmp_path / "source", "wb") as file:
        file.write(b"a" + bytes(3 << 20) + b"b")
        file.seek(1 << 30)
        file.write(b"c" * 5000 + bytes(9000))
    sparse.copy(source, tmp_path / "copy")
    with open(source, "rb") as file:
        size, spans = source.stat().st_size, sparse.extents(file.fileno())
        sparse.write_spans(
            lambda at, n: os.pread(file.fileno(), n, at), spans, size, tmp_path / "dug"
        )
    for name, most in (("copy", 4 << 20), ("dug", 64 << 10)):
        tool("cmp", source, tmp_path / name)
        assert (tmp_path / name).stat().st_blocks * 512 < most


@pytest.mark.parametrize(
    ("mode", "group", "advice"),
    [(0o660, 54321, "--group-add 54321"), (0o660, 1, "usermod -aG daemon"), (0o600, 0, "setfacl")],
)
def test_the_way_to_a_closed_kvm_is_named(monkeypatch, mode, group, advice):
    assert advice in accel.way_to_kvm(SimpleNamespace(st_mode=mode, st_gid=group))


@pytest.mark.parametrize("module", [lzma, gzip])
def test_a_zstd_without_xz_and_gzip_is_enough(tmp_path, replace, module):
    replace("zstd", "echo 'zstd: compiled without HAVE_LZMA and HAVE_ZLIB' >&2; exit 1")
    plain = write_tar(tmp_path / "tar", [entry("file", b"content")]).read_bytes()
    (tmp_path / "tar").write_bytes(module.compress(plain))
    making.build(Recipe(str(tmp_path / "tar")), tmp_path / "image")
    assert tool("unsquashfs", "-cat", tmp_path / "image", "file") == b"content"

    elf = b"\x7fELF\x02".ljust(18, b"\0") + b"\x3e".ljust(64, b"\0")
    payload = module.compress(elf) + (struct.pack("<I", len(elf)) if module is lzma else b"")
    header = bytearray(1024)
    header[0x1F1], header[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", header, 0x248, 0, len(payload))
    (tmp_path / "bzImage").write_bytes(header + payload)
    (tmp_path / "cut").write_bytes(header + payload[:-12])
    with pytest.raises(BuildError, match="cut is truncated"):
        kernel.find(tmp_path / "cut", AMD64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel.drivers, "missing_from", lambda elf: [])
        assert kernel.find(tmp_path / "bzImage", AMD64).file.read_bytes() == elf


@pytest.fixture
def archive(monkeypatch):
    """In place of Debian's archive."""
    state = {"version": "6.12.1"}

    class Index:
        def __init__(self, arch):
            if not state["version"]:
                raise BuildError("offline")

        def get(self, name):
            return SimpleNamespace(needs=lambda: [[name]])

    def fetch(wanted, into):
        (into / f"linux-image-{state['version']}+deb13_1.deb").touch()

    def install(tar, *_):
        write_tar(tar, [entry("version", state["version"].encode())])

    monkeypatch.setattr(debian, "read_index", Index)
    monkeypatch.setattr(debian, "fetch", fetch)
    monkeypatch.setattr(packages, "install", install)
    return state


def test_doctor_gives_the_age_of_the_download_and_prune_refreshes_it(archive):
    def parts():
        return *debian.files(debian.KERNEL), making.base_image(bases.MINIMAL)

    for path in parts():
        assert time.time() - path.stat().st_mtime < 86400
        os.utime(path, (time.time() - 100.5 * 86400,) * 2)
    deb, image = parts()  # A use does not make them younger.
    status, detail = doctor._cache_age()
    assert (status, "100 days" in detail, "prune --refresh" in detail) == ("note", True, True)

    archive["version"] = None
    with pytest.raises(BuildError, match="offline"):
        prune.refresh_cache()
    assert parts() == (deb, image)

    archive["version"] = "6.12.2"
    prune.refresh_cache()
    archive["version"] = None
    deb, image = parts()
    assert ("6.12.2" in deb.name, tool("unsquashfs", "-cat", image, "version")) == (True, b"6.12.2")
    assert doctor._cache_age().status == "ok"


def test_each_built_in_image_is_kept_and_refreshed_and_the_slow_one_says_so(archive, caplog):
    minimal = making.base_image(bases.MINIMAL)
    assert ("building the minimal image" in caplog.text, "quicker" in caplog.text) == (True, False)
    default = making.base_image(bases.DEFAULT)
    assert "--image minimal is quicker" in caplog.text
    archive["version"] = "6.12.2"
    prune.refresh_cache()
    prune.remove_unused()
    for image in (minimal, default):
        assert tool("unsquashfs", "-cat", image, "version") == b"6.12.2"


def test_a_refresh_drops_the_tuned_kernel_only_for_a_newer_linux(archive):
    banner = b"Linux version 6.12.1-keelvm (keelvm@keelvm)"
    built = cache.entry(tuned.NAME, [], lambda into: (into / "vmlinux").write_bytes(banner))
    prune.refresh_cache()
    assert built.exists()
    archive["version"] = "6.12.10"
    prune.refresh_cache()
    assert not built.exists()
