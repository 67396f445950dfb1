"""The host's own tests inside an arm64 guest, which stands in for an Arm machine.

Its emulated CPU has virtualization, so KVM works there. A second emulator would be too slow.
KEELVM_TEST_FILES names other tests to run there, such as `tests`, which takes hours.
"""

import json
import os
import shlex
import shutil
from contextlib import ExitStack

import pytest

from keelvm import Sandbox
from keelvm_build import cache, debian, disks, initramfs, qemu, runtime
from keelvm_build.architectures import ARM64
from keelvm_build.host import tools
from keelvm_build.images import archives, bases, making
from keelvm_build.images.tree import Tree
from keelvm_build.kernels import kernel
from qemu_tests import suite
from qemu_tests.support import busybox_image_file, make_harness
from tests.support import sh

pytestmark = [pytest.mark.huge, pytest.mark.timeout(4 * 3600)]

TOOLS = """
    e2fsprogs fakeroot libarchive-tools mmdebstrap patchelf qemu-system-arm qemu-system-x86
    qemu-utils skopeo squashfs-tools squashfs-tools-ng umoci zstd
"""
# Those that depend on the host's architecture.
FILES = """
    tests/lifecycle/test_architectures.py tests/services/test_jobs.py tests/test_accounts.py
    tests/test_guard.py tests/test_pulling.py tests/test_stored.py tests/test_vmm_choice.py
    tests/test_vsock_device.py tests/test_wire.py
"""
SET_UP = """
    ldconfig
    ln -s fakeroot-sysv /usr/bin/fakeroot
    printf '#!/usr/bin/python3\\nfrom keelvm.cli import main\\nmain()\\n' > /usr/bin/keelvm
    chmod +x /usr/bin/keelvm
    cp -a /suite/cache /root/cache
"""


def image_with_tools():
    """Only unpacked over `minimal`, since an emulated dpkg would take half an hour."""
    base = making.base_image(bases.MINIMAL, ARM64)

    def build(into):
        with ExitStack() as resources:
            root = resources.enter_context(cache.scratch()) / "root"
            debian.extract(debian.read_index(ARM64).closure(TOOLS.split()), root)
            archives.add_tar(tree := Tree(), archives.open_squashfs(base, resources))
            archives.add_folder(tree, root / "usr", "/usr")
            archives.add_folder(tree, root / "etc/containers", "/etc/containers")
            with disks.squashing(into / "image.sqfs") as pipe:
                tree.write(pipe)

    return cache.entry("image_of_an_arm64_host", [TOOLS], build) / "image.sqfs"


@pytest.fixture(scope="module")
def virtualization(tmp_path_factory):
    wrapper = tmp_path_factory.mktemp("qemu") / ARM64.qemu
    real = shlex.join(tools.words([qemu.find(ARM64)]))
    wrapper.write_text(f'#!/bin/sh\nexec {real} "$@" -machine virtualization=on\n')
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEELVM_QEMU", str(wrapper))
        yield


@pytest.fixture(scope="module")
def host(tmp_path_factory, virtualization):
    folder, booted = tmp_path_factory.mktemp("suite"), kernel.debian_kernel(ARM64)
    parts = [booted.file, initramfs.initramfs(booted.modules, ARM64), runtime.folder(ARM64)]
    parts += [runtime.toolkit(ARM64) / "usr", *debian.files("libc6", arch=ARM64)]
    parts += [busybox_image_file(ARM64)]
    suite.fill(source := folder / "suite.source", ARM64, parts)
    shutil.copy(busybox_image_file(ARM64), source / "busybox.sqfs")
    options = {"image": image_with_tools(), "harnesses": [make_harness(folder, "suite", "/suite")]}
    options |= {"accel": "tcg", "memory": "4G", "privileged": True, "warm": False}
    with Sandbox.start(arch="arm64", **options) as box:
        sh(box, ["sh", "-ec", SET_UP])
        box.configure(env=suite.ENV | {"KEELVM_CACHE": "/root/cache"})
        yield box


def test_by_default_it_boots_an_arm64_guest_under_kvm(host):
    script = """
        keelvm start inner --no-warm --image /suite/busybox.sqfs >&2
        keelvm exec inner -- busybox uname -m
        keelvm ls --json
        keelvm rm --force inner >&2
    """
    machine, listing = sh(host, ["sh", "-ec", script]).split("\n", 1)
    assert (machine, json.loads(listing)[0]["accel"]) == ("aarch64", "kvm")


def test_the_core_under_kvm(host):
    suite.run_pytest(host, "qemu_tests/test_core.py")


def test_the_fast_tests_pass(host):
    files = os.environ.get("KEELVM_TEST_FILES", FILES).split()
    suite.run_pytest(host, "-m", "not slow and not huge", *files)
