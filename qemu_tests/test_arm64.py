"""An arm64 guest, on any host. `make test-arm64` runs many of the other files' tests in one."""

import pytest

from keelvm import Sandbox
from keelvm.vmm import accel
from keelvm_build.architectures import ARM64
from qemu_tests.support import busybox_image_file, describe
from tests.support import sh


@pytest.mark.slow
def test_it_boots_sealed_and_runs_a_command_as_another_user():
    with Sandbox.start(arch="arm64", image=busybox_image_file(ARM64), warm=False) as box:
        assert sh(box, "busybox uname -m; busybox id -u", user="1000:1000") == "aarch64\n1000\n"
        assert ("sealed" in box.info().capabilities, describe(box.name).arch) == (True, "arm64")


@pytest.mark.slow
def test_the_guest_that_probes_for_kvm_ends_qemu():
    assert accel.runs_a_guest("tcg", ARM64)
