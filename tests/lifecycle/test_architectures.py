"""Which architecture a sandbox gets, and that nothing made for the other one gets into it."""

import gzip
import json
import struct

import pytest

from keelvm import Sandbox, SandboxError, build_image
from keelvm.home import images
from keelvm_build import ext4, store
from keelvm_build.architectures import AMD64, ARM64, HOST
from keelvm_build.host import tools
from keelvm_build.host.tools import BuildError
from keelvm_build.images import making
from keelvm_build.kernels import formats
from tests.images import FOREIGN, entry, program_for, symlink, write_tar
from tests.lifecycle.support import start, states
from tests.support import keelvm

MISMATCH = f"is for {FOREIGN.name}, and the guest is {HOST.name}: give --arch {FOREIGN.name}"
IMAGE = bytes(0x38) + b"ARM\x64".ljust(200, b"\0")
KERNELS = {"amd64": program_for(AMD64), "arm64": IMAGE}


def architectures():
    return {info.name: info.arch for info in Sandbox.list()}


@pytest.fixture
def foreign_image(tmp_path):
    entries = [entry("usr/bin/dash", program_for(FOREIGN)), symlink("usr/bin/sh", "dash")]
    root = write_tar(tmp_path / "root.tar", [*entries, symlink("bin", "usr/bin")])
    making.build(making.Recipe(str(root), arch=FOREIGN), tmp_path / "image.sqfs")
    return tmp_path / "image.sqfs"


def test_the_option_wins_over_the_variable_and_that_over_the_host(monkeypatch):
    start("a").stop()
    monkeypatch.setenv("KEELVM_ARCH", FOREIGN.name)
    start("b").stop()
    start("c", arch=HOST.name).stop()
    start("a").stop()
    assert architectures() == {"a": HOST.name, "b": FOREIGN.name, "c": HOST.name}
    monkeypatch.setenv("KEELVM_ARCH", "sparc")
    with pytest.raises(SandboxError, match="KEELVM_ARCH must be amd64 or arm64, and not 'sparc'"):
        start("d")


def test_a_sandbox_and_its_copies_keep_theirs():
    with start("dev", arch=FOREIGN.name) as box:
        box.snapshot("saved")
    start("copy", snapshot="saved").stop()
    assert architectures() == {"dev": FOREIGN.name, "copy": FOREIGN.name}
    refused = f"is for {FOREIGN.name}, and cannot run as {HOST.name}"
    for name, options, title in [
        ("dev", {}, "sandbox 'dev'"),
        ("new", {"snapshot": "saved"}, "snapshot 'saved'"),
        ("new", {"snapshot": "saved", "cold": True}, "snapshot 'saved'"),
    ]:
        with pytest.raises(SandboxError, match=f"{title} {refused}"):
            start(name, arch=HOST.name, **options)
    assert states() == {"dev": "stopped", "copy": "stopped"}


def test_a_restore_refuses_a_snapshot_of_the_other():
    with start(arch=FOREIGN.name) as other:
        other.snapshot("saved")
    refused = f"snapshot 'saved' is for {FOREIGN.name}, and cannot run as {HOST.name}"
    with start("dev") as box:
        with pytest.raises(SandboxError, match=refused):
            box.restore("saved")
        assert (states(), architectures()) == ({"dev": "running"}, {"dev": HOST.name})


def test_an_image_of_the_other_is_refused_by_name(foreign_image, tmp_path, reader):
    images.add("app", store.add(foreign_image))
    for image, title in [(foreign_image, r"\S+/image.sqfs"), ("app", "app")]:
        with pytest.raises(SandboxError, match=f"/usr/bin/dash in {title} {MISMATCH}"):
            start(image=image)
    (tmp_path / "Dockerfile").write_text("FROM app\n")
    with pytest.raises(SandboxError, match=f"in app {MISMATCH}"):
        build_image(tmp_path, name="more")
    start("dev", image="app", arch=FOREIGN.name).stop()
    [listed] = json.loads(keelvm("images", "ls", "--json").stdout)
    assert (listed["name"], listed["arch"]) == ("app", FOREIGN.name)


def test_a_root_disk_and_a_kernel_of_the_other_are_refused_by_name(tmp_path):
    (tmp_path / "root/bin").mkdir(parents=True)
    (tmp_path / "root/bin/sh").write_bytes(program_for(FOREIGN))
    tools.run([*ext4.mke2fs(), "-d", tmp_path / "root", tmp_path / "disk", "256M"])
    (tmp_path / "kernel").write_bytes(KERNELS[FOREIGN.name])
    for option in ("root_disk", "kernel"):
        file = tmp_path / option.removeprefix("root_")
        with pytest.raises(SandboxError, match=f"{file} {MISMATCH}"):
            start(**{option: file})


def test_an_arm64_kernel_is_taken_plain_gzipped_or_in_its_efi_wrapper():
    packed = gzip.compress(IMAGE)
    wrapped = (b"MZ\0\0zimg" + struct.pack("<II", 64, len(packed))).ljust(64, b"\0") + packed
    for shipped in (IMAGE, packed, wrapped + b"the code that unpacks it"):
        assert formats.bootable(shipped, ARM64, "k") == IMAGE
    for shipped, reason in [
        (packed[:-9], "k is truncated"),
        (wrapped[:12], "k is truncated"),
        (b"MZ" + IMAGE[2:0x3C] + struct.pack("<I", 4096), "k is truncated"),
        (program_for(ARM64), "k is not an Image for arm64"),
    ]:
        with pytest.raises(BuildError, match=reason):
            formats.bootable(shipped, ARM64, "k")
