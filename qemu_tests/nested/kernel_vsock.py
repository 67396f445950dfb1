"""Run by test_firecracker.py, and only in its outer guest, since it opens AF_VSOCK."""

import os
import subprocess

import pytest

import vsock_rpc
from keelvm_build import ext4, initramfs, kernel
from tests.support import noise

pytestmark = pytest.mark.skipif("KEELVM_TEST_GUEST" not in os.environ, reason="not in our guest")


def test_a_guest_is_reached_by_its_cid(busybox_image, tmp_path):
    ext4.create(tmp_path / "vda", 1 << 30)
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-m", "256"]
    command += ["-accel", "kvm", "-cpu", "host", "-serial", "stdio"]
    command += ["-kernel", kernel.find("tuned").elf, "-initrd", initramfs.initramfs(())]
    command += ["-append", "console=ttyS0 quiet reboot=k panic=-1 keelvm.init"]
    command += ["-drive", f"if=virtio,format=raw,file={tmp_path / 'vda'}"]
    command += ["-drive", f"if=virtio,format=raw,readonly=on,file={busybox_image}"]
    command += ["-device", "vhost-vsock-pci,guest-cid=42"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as vmm:
        try:
            with vsock_rpc.connect("vsock:42", timeout=600) as guest:
                data = noise(1 << 20)
                assert guest.run(["cat"], input=data).stdout == data
                guest.shutdown()
            assert vmm.wait(300) == 0
        finally:
            vmm.kill()
