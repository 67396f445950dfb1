"""The real Firecracker, and the kernel's own vsock. With no KVM here, they run in an emulated guest.

They need a Firecracker binary, on PATH or in KEELVM_FIRECRACKER.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm.vmm import accel, firecracker
from keelvm_build import cache, debian, initramfs, kernel, runtime
from qemu_tests.support import busybox_image_file, debian_image_file, kernel_modules, make_harness

ROOT = Path(__file__).parent.parent
HOST_ONLY = ("ast-serialize", "grimp", "hypothesis", "librt", "mypy=", "pip=", "ruff")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not firecracker.program(), reason="there is no Firecracker binary"),
]


def python_packages():
    """Ours need the guest's version of Python, whose bytecode an emulator is slow to make."""
    pins = (ROOT / "requirements.lock").read_text().split()
    pins = [pin for pin in pins if not pin.startswith(HOST_ONLY)]

    def build(into):
        runtime.install_wheels(into, pins)
        runtime.run_python(["-m", "compileall", "--invalidation-mode=unchecked-hash", "-q", into])

    return cache.entry("packages_for_nested_tests", pins, build)


def make_suite(folder):
    """This checkout, and each built part that it will look for in the cache."""
    source = folder / "suite.source"
    shutil.copytree(ROOT, source / "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    runtime.run_python(["-m", "compileall", "--invalidation-mode=unchecked-hash", "-q", source])
    shutil.copytree(python_packages(), source / "packages")
    ours = kernel.debian_kernel()
    parts = [ours.elf, kernel.find("tuned").elf, busybox_image_file(), *debian.files("libc6")]
    parts += [initramfs.initramfs(ours.modules), initramfs.initramfs(()), runtime.toolkit() / "usr"]
    for part in parts:
        shutil.copytree(part.parent, source / "cache" / part.parent.name, symlinks=True)
    files = {"firecracker": Path(firecracker.program()).read_bytes()}
    files |= kernel_modules("kvm_amd", "vhost_vsock")
    return make_harness(folder, "suite", "/suite", files)


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    image = debian_image_file("qemu-system-x86", "e2fsprogs", "kmod", "squashfs-tools")
    suite = make_suite(tmp_path_factory.mktemp("suite"))
    options = {"image": image, "harnesses": [suite], "memory": "4G", "privileged": True}
    with Sandbox.start(accel="tcg", **options) as box:
        box.run("for module in /suite/*.ko; do insmod $module || exit; done", check=True)
        env = {
            "PYTHONPATH": "/suite/repo:/suite/repo/build:/suite/packages",
            "KEELVM_CACHE": "/suite/cache",
            "KEELVM_FIRECRACKER": "/suite/firecracker",
            "KEELVM_TEST_GUEST": "1",
        }
        box.configure(env=env)
        yield box


def run_pytest(outer, *args, **env):
    command = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "--timeout=1200", *args]
    if outer:
        say = sys.stdout.buffer.write
        result = outer.run(["python3", *command], env=env, workdir="/suite/repo", on_stdout=say)
        code, output = result.exit_code, result.stdout + result.stderr
    else:
        done = subprocess.run([sys.executable, *command], env=os.environ | env, capture_output=True)
        code, output = done.returncode, done.stdout + done.stderr
    assert code == 0, output.decode()
    assert b"skipped" not in output


@pytest.fixture
def host(request):
    """Where KVM works: here, which is None, or else in the outer guest."""
    return request.getfixturevalue("outer") if accel.kvm_problem() else None


@pytest.mark.parametrize("which", ["debian", "tuned"])
def test_the_core_under_firecracker(host, which):
    files = ["qemu_tests/test_core.py", "qemu_tests/nested/firecracker_only.py"]
    run_pytest(host, *files, KEELVM_TEST_VMM="firecracker", KEELVM_TEST_KERNEL=which)


def test_the_kernels_vsock(outer):
    run_pytest(outer, "qemu_tests/nested/kernel_vsock.py")
