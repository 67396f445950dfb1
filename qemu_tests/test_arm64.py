"""An arm64 guest, on any host. `make test-arm64` runs many of the other files' tests in one."""

import shutil

import pytest

from keelvm import Sandbox
from keelvm_build import accel
from keelvm_build.architectures import ARM64
from qemu_tests import manual
from qemu_tests.support import busybox_image_file, describe
from tests.support import sh

OWN_QEMU = "qemu-system-aarch64 -machine virt,gic-version=max -cpu neoverse-n1"


@pytest.mark.slow
def test_it_boots_sealed_and_runs_a_command_as_another_user():
    with Sandbox.start(arch="arm64", image=busybox_image_file(ARM64), warm=False) as box:
        assert sh(box, "busybox uname -m; busybox id -u", user="1000:1000") == "aarch64\n1000\n"
        assert ("sealed" in box.info().capabilities, describe(box.name).arch) == (True, "arm64")


@pytest.mark.slow
def test_the_guest_that_probes_for_kvm_ends_qemu():
    assert accel.runs_a_guest("tcg", ARM64)


@pytest.mark.huge
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("heading", "more"), [("With an initramfs", "-initrd initramfs"), ("A baked root", "")]
)
def test_the_manuals_builds_boot_under_your_own_qemu(tmp_path, monkeypatch, heading, more):
    monkeypatch.setenv("KEELVM_ARCH", "arm64")
    shutil.copy(manual.make_own_root(tmp_path, ARM64), tmp_path / "root.ext4")
    manual.run(manual.block(heading), tmp_path)
    qemu = manual.block("QEMU without /dev/vhost-vsock").rstrip()
    qemu = qemu.replace("qemu-system-x86_64 -accel kvm -cpu host", OWN_QEMU)
    with manual.vmm(f"{qemu} {more}", tmp_path):
        manual.drive("firecracker:v.sock", tmp_path)
