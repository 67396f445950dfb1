"""QEMU with KVM, the real Firecracker, and the kernel's own vsock.

Without KVM, they run inside an emulated guest.
Firecracker is taken from PATH or KEELVM_FIRECRACKER, with its jailer beside it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm.vmm import firecracker
from keelvm_build import accel, debian, initramfs, runtime
from keelvm_build.architectures import HOST
from keelvm_build.images import bases, making
from keelvm_build.kernels import kernel
from qemu_tests import manual, suite
from qemu_tests.support import busybox_image_file, debian_image_file, kernel_modules, make_harness

pytestmark = pytest.mark.timeout(3600)
needs_firecracker = pytest.mark.skipif(
    not firecracker.program(), reason="no firecracker is on PATH or in KEELVM_FIRECRACKER"
)


def make_suite(folder, which, embedded):
    """This checkout, and each built part that it will look for in the cache."""
    ours = kernel.find(which)
    parts = [ours.file, busybox_image_file(), *debian.files("libc6")]
    parts += [making.base_image(bases.MINIMAL)]
    parts += [initramfs.initramfs(ours.modules), runtime.toolkit() / "usr"]
    suite.fill(source := folder / "suite.source", HOST, [*parts, runtime.folder()])
    shutil.copytree(embedded, source / "embedded")
    files = kernel_modules("kvm_amd", "vhost_vsock", "tun")
    if program := firecracker.program():
        files["firecracker"] = Path(program).read_bytes()
        files["jailer"] = Path(program).with_name("jailer").read_bytes()
    return make_harness(folder, "suite", "/suite", files)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("debian", marks=pytest.mark.slow),
        pytest.param("tuned", marks=pytest.mark.huge),
    ],
)
def which(request):
    return request.param


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, which):
    """What docs/embedding.md builds for that kernel. Only the tuned one boots a baked root."""
    root = manual.make_own_root(folder := tmp_path_factory.mktemp("embedded"))
    if which == "tuned":
        manual.run(manual.block("A baked root"), folder)
    else:
        root.rename(folder / "root.ext4")
        manual.run(manual.block("With an initramfs"), folder)
    return folder


@pytest.fixture(scope="module")
def outer(tmp_path_factory, which, embedded):
    image = debian_image_file(
        "qemu-system-x86", "e2fsprogs", "kmod", "squashfs-tools", "qemu-utils", "squashfs-tools-ng"
    )
    disk = make_suite(tmp_path_factory.mktemp("suite"), which, embedded)
    options = {"image": image, "harnesses": [disk], "memory": "4G", "privileged": True}
    with Sandbox.start(accel="tcg", **options) as box:
        box.run("for module in /suite/*.ko; do insmod $module; done; ls /dev/kvm", check=True)
        script = "#!/usr/bin/python3\nfrom keelvm.cli import main\nmain()\n"
        box.files.write("/usr/bin/keelvm", script, mode=0o755)
        env = {
            **suite.ENV,
            "KEELVM_FIRECRACKER": "/suite/firecracker" if firecracker.program() else "",
            "KEELVM_TEST_GUEST": "1",
            "KEELVM_TEST_KERNEL": which,
            "KEELVM_TEST_EMBEDDED": "/suite/embedded",
        }
        box.configure(env=env)
        yield box


def run_pytest(outer, *args, **env):
    if outer:
        assert b"skipped" not in suite.run_pytest(outer, *args, **env)
        return
    command = [sys.executable, *suite.PYTEST, *args]
    done = subprocess.run(command, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.fixture
def host(request, which, embedded, monkeypatch):
    """Where KVM works: here, which is None, or else in the outer guest."""
    monkeypatch.setenv("KEELVM_TEST_KERNEL", which)
    monkeypatch.setenv("KEELVM_TEST_EMBEDDED", str(embedded))
    return request.getfixturevalue("outer") if accel.kvm_problem() else None


@pytest.mark.huge
@pytest.mark.parametrize("which", ["debian"], indirect=True)
def test_qemu_with_kvm_starts_warm_forks_and_pauses(host):
    saving = "five_rounds or eight_forks or entropy or paused or a_warm_guest"
    files = [
        "qemu_tests/nested/on_kvm.py",
        "qemu_tests/test_core.py",
        "qemu_tests/test_snapshots.py",
    ]
    run_pytest(host, *files, "-k", f"on_kvm or test_core or {saving}", KEELVM_FIRECRACKER="")


@needs_firecracker
def test_the_core_under_firecracker(host):
    run_pytest(host, "qemu_tests/test_core.py", KEELVM_TEST_VMM="firecracker")


@needs_firecracker
def test_what_is_firecrackers_own(host):
    run_pytest(host, "qemu_tests/nested/on_firecracker.py")


@needs_firecracker
def test_the_kernels_vsock(outer):
    run_pytest(outer, "qemu_tests/nested/kernel_vsock.py")
