"""Boots that must fail at once, name the disk, and leave vda as it was."""

import hashlib
import os
from pathlib import Path

import pytest

from keelvm import BootError, Sandbox, SandboxError
from qemu_tests.support import describe, make_harness, sandbox_folders


def digest(path):
    """Of the parts that hold data, since the file is sparse and 256 GB long."""
    total, position = hashlib.sha256(), 0
    with open(path, "rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(position, os.SEEK_DATA)
            except OSError:
                return total.digest()
            position = file.seek(start, os.SEEK_HOLE)
            total.update(b"%d" % start + os.pread(file.fileno(), position - start, start))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    # Noise, so that it is long enough to be cut in half.
    return make_harness(
        tmp_path_factory.mktemp("first"), "first", "/opt/x", {"f": os.urandom(9999).hex()}
    )


@pytest.fixture(scope="module")
def folder(busybox_image, first):
    Sandbox.start("victim", image=busybox_image, harnesses=[first]).stop()
    return Path(describe("victim").folder)


def fails(folder, reason, **options):
    before = digest(folder / "vda.ext4")
    with pytest.raises(BootError, match=reason) as error:
        Sandbox.start("victim", **options)
    assert "The console's last lines" in str(error.value)
    assert digest(folder / "vda.ext4") == before
    assert describe("victim").state == "stopped"


def test_a_vda_of_zeros(folder):
    (folder / "vda.ext4").rename(folder / "real")
    try:
        (folder / "vda.ext4").write_bytes(bytes(1 << 20))
        fails(folder, "/dev/vda holds no known filesystem")
    finally:
        (folder / "real").replace(folder / "vda.ext4")


def test_a_truncated_harness_disk(folder, first):
    stored = folder / "harness-first.sqfs"
    stored.chmod(0o644)
    os.truncate(stored, 8192)
    try:
        fails(folder, "/dev/vdc is truncated")
    finally:
        stored.write_bytes(first.read_bytes())


def test_two_harnesses_with_one_mount_point(folder, tmp_path):
    second = make_harness(tmp_path, "second", "/opt/x")
    fails(
        folder, "'first' on /dev/vdc mounts at /opt/x, and 'second' on /dev/vdd", harnesses=[second]
    )
    assert describe("victim").harnesses == ["first"]


def test_what_the_host_can_see_is_refused_without_a_boot(folder, first, tmp_path):
    (tmp_path / "cut.sqfs").write_bytes(first.read_bytes()[:8192])
    (tmp_path / "text.sqfs").write_text("hello")
    before = sandbox_folders()
    for name, options, reason in [
        ("new", {"harnesses": [tmp_path / "cut.sqfs"]}, "cut.sqfs is truncated"),
        ("new", {"image": tmp_path / "text.sqfs"}, "text.sqfs is not a squashfs"),
        ("new", {"harnesses": [tmp_path]}, "is a folder"),
        ("new", {"harnesses": [first, first]}, "may not overlap"),
        ("new", {"memory": "512"}, "write it as 512M"),
        ("../up", {}, "a name is"),
        ("new", {"image": first}, "is a harness disk"),
        ("victim", {"image": "minimal"}, "another image"),
    ]:
        with pytest.raises(SandboxError, match=reason):
            Sandbox.start(name, **options)
    assert sandbox_folders() == before
