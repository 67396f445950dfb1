"""docs/embedding.md, with a plain QEMU. test_nested.py has the parts that need KVM or AF_VSOCK."""

import shlex
import subprocess

import pytest

import vsock_rpc
from keelvm import Sandbox
from keelvm_build import cache, rootfs
from keelvm_build.images.making import Recipe
from qemu_tests import manual
from qemu_tests.support import make_harness
from tests.support import sh

QEMU = manual.block("QEMU without /dev/vhost-vsock").replace(*manual.EMULATED).rstrip()
SERVICE = 'command = "cat /tmp/hello"\nready.port = 1'  # So that it is waited for until it exits.


def test_an_initramfs_boots_an_untouched_root_on_debians_kernel(tmp_path):
    manual.make_own_root(tmp_path).rename(tmp_path / "root.ext4")
    manual.run(manual.block("With an initramfs"), tmp_path)
    with manual.vmm(f"{QEMU} -initrd initramfs", tmp_path):
        manual.drive("firecracker:v.sock", tmp_path)


@pytest.mark.slow
def test_a_baked_root_boots_with_no_initramfs_and_is_sealed(tmp_path, tuned):
    manual.make_own_root(tmp_path)
    manual.run(manual.block("A baked root"), tmp_path)
    assert (tmp_path / "kernel-args").read_text() in (manual.DOCS / "embedding.md").read_text()
    with manual.vmm(QEMU, tmp_path):
        manual.drive("firecracker:v.sock", tmp_path)

    harness = make_harness(tmp_path, "app", "/opt/app", {}, SERVICE)
    manual.run("truncate -s 1G root.ext4; echo keelvm.hostname=named >> kernel-args", tmp_path)
    drive = shlex.quote(f"file={harness},format=raw,if=virtio,readonly=on")
    with (
        manual.vmm(f"{QEMU} -drive {drive}", tmp_path),
        vsock_rpc.connect(f"firecracker:{tmp_path}/v.sock", timeout=300) as guest,
    ):
        [service] = guest.wait_for_services()  # With no `keelvm.hold`, it has started by itself.
        assert [chunk.data for chunk in guest.logs(service.job)] == [b"hello from "]
        assert (guest.info().hostname, guest.info().disk.total > 900 << 20) == ("named", True)
        assert guest.files.read("/modules/mine.ko") == b"not a module"
        maps = guest.files.read_text("/proc/1/maps").splitlines()
        assert all(" /keelvm/" in line for line in maps if "/" in line)
        for attempt in ("echo >> /keelvm/libc.so.6", "busybox mv /keelvm /k", "cat /dev/vda"):
            assert guest.run(attempt).exit_code == 1
        guest.run("busybox rm -rf /*")
        assert guest.files.exists("/keelvm/python")
        assert not guest.files.exists("/sbin/keelvm-init")
        guest.shutdown()


@pytest.mark.slow
def test_the_tuned_kernel_has_what_real_work_needs(tuned):
    script = """
        test ! -e /proc/modules; grep -q fuse /proc/filesystems; test -c /dev/net/tun
        grep -q Seccomp /proc/self/status; unshare -CUimnpuTf true
        python3 -c 'import socket; socket.create_server(("::1", 0), family=socket.AF_INET6)'
    """
    with Sandbox.start(kernel=tuned, privileged=True) as box:
        sh(box, ["sh", "-ec", script], max_memory="256M", max_pids=99, max_cpus=1)
        assert box.info().kernel.endswith("-keelvm")
        with box.fork()[0] as copy:
            copy.ping()


UNIT = """
cat > /etc/systemd/system/report.service <<END
[Service]
Type=idle
ExecStart=sh -c 'echo state: \\$(systemctl is-system-running --wait); reboot -f'
StandardOutput=tty
TTYPath=/dev/ttyS0
END
systemctl add-wants multi-user.target report.service
systemctl mask getty.target
"""


@pytest.mark.slow
def test_systemd_boots_on_the_tuned_kernel(tuned):
    def build(into):
        (into / "setup").write_text(UNIT)
        rootfs.build(
            Recipe(packages=["systemd-sysv", "libkmod2"], script=into / "setup"), into / "root"
        )

    root = cache.entry("root_with_systemd", [UNIT], build) / "root"
    command = ["qemu-system-x86_64", *manual.EMULATED[1].split(), "-m", "512M", "-nodefaults"]
    command += ["-display", "none", "-serial", "stdio", "-no-reboot", "-kernel", tuned]
    command += ["-append", "console=ttyS0 loglevel=4 reboot=k panic=-1 root=/dev/vda rw"]
    command += ["-drive", "file=root,format=raw,if=virtio,snapshot=on"]
    done = subprocess.run(command, cwd=root.parent, input=b"", capture_output=True, timeout=280)
    assert b"state: running" in done.stdout, done.stdout.decode(errors="replace")
