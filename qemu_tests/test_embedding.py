"""docs/embedding.md, with a plain QEMU. test_nested.py has the parts that need KVM or AF_VSOCK."""

import shlex
import shutil

import pytest

import vsock_rpc
from keelvm import Sandbox
from keelvm_build import cache, rootfs
from keelvm_build.images.making import Recipe
from qemu_tests import manual
from qemu_tests.support import check_freed_memory_goes_back, make_harness
from tests.support import check_owner_grace, sh
from vsock_rpc.internal import run_blocking, set_egress

QEMU = manual.block("QEMU without /dev/vhost-vsock").replace(*manual.EMULATED).rstrip()
SERVICE = 'command = "cat /tmp/hello"\nready.port = 1'  # So that it is waited for until it exits.


def test_an_initramfs_boots_an_untouched_root_on_debians_kernel(tmp_path):
    manual.make_own_root(tmp_path).rename(tmp_path / "root.ext4")
    manual.run(manual.block("With an initramfs"), tmp_path)
    manual.run("echo keelvm.owner_grace=3 >> kernel-args", tmp_path)
    with manual.vmm(f"{QEMU} -initrd initramfs", tmp_path):
        check_owner_grace(f"firecracker:{tmp_path}/v.sock")
        manual.drive("firecracker:v.sock", tmp_path)


@pytest.mark.huge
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
        run_blocking(lambda: set_egress(guest._inner, ["a.test"], [443], {}, b""))
        assert guest.files.exists("/sys/class/net/keelvm0")
        guest.shutdown()


@pytest.mark.huge
def test_the_tuned_kernel_has_what_real_work_needs_and_reports_free_pages(tuned):
    script = """
        test ! -e /proc/modules; grep -q fuse /proc/filesystems; test -c /dev/net/tun
        grep -q Seccomp /proc/self/status; unshare -CUimnpuTf true
        python3 -c 'import socket; socket.create_server(("::1", 0), family=socket.AF_INET6)'
    """
    with Sandbox.start(kernel=tuned, privileged=True) as box:
        sh(box, ["sh", "-ec", script], max_memory="256M", max_pids=99, max_cpus=1)
        assert box.info().kernel.endswith("-keelvm")
        check_freed_memory_goes_back(box)
        with Sandbox.start(snapshot=box.snapshot()) as copy:
            check_freed_memory_goes_back(copy)


@pytest.mark.huge
def test_the_unit_file_serves_in_an_ordinary_vm(tmp_path, tuned):
    """The image's systemd is this VM's PID 1."""

    def build(into):
        # The links that `systemctl enable` makes, for a file that is not there yet.
        links = "for at in . multi-user.target.wants; do ln -s /keelvm/keelvm.service $at; done"
        (into / "setup").write_text(f"cd /etc/systemd/system; {links}")
        rootfs.build(
            Recipe(packages=["systemd-sysv", "libkmod2"], script=into / "setup"), into / "root"
        )

    root = cache.entry("root_with_the_unit", ["libkmod2"], build) / "root"
    rootfs.build(Recipe(str(root)), tmp_path / "root.ext4")  # With the runtime as it is now.
    (tmp_path / "vmlinux").symlink_to(tuned)
    (tmp_path / "kernel-args").write_text(
        "quiet console=ttyS0 norandmaps root=/dev/vda rw panic=-1"
    )
    with (
        manual.vmm(QEMU, tmp_path, last_words="reboot: Power down"),
        vsock_rpc.connect(f"firecracker:{tmp_path}/v.sock", timeout=300) as guest,
    ):
        assert (
            sh(guest, "systemctl is-system-running --wait; cat /proc/1/comm")
            == "running\nsystemd\n"
        )
        guest.files.write("/home/user/file", "written", user="user")
        assert sh(guest, "stat -c %U file; cat file", user="user") == "user\nwritten"
        assert "init" not in guest.info().capabilities
        guest.spawn("systemctl poweroff -f", detach=True)
    shutil.rmtree(tmp_path)
