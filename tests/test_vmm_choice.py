"""Choosing a VMM, with a script that only has Firecracker's version."""

import json
import os

import pytest

from keelvm import CannotRestore, SandboxError
from keelvm.vmm import accel, choice
from keelvm.vmm.machine import Machine
from tests.support import keelvm


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version, kvm_problem=None):
        program = tmp_path / os.urandom(4).hex()
        program.write_text(f"#!/bin/sh\necho Firecracker v{version}\n")
        program.chmod(0o755)
        monkeypatch.setenv("KEELVM_FIRECRACKER", str(program))
        monkeypatch.setattr(accel, "kvm_problem", lambda: kvm_problem)

    return install


def test_auto_takes_firecracker_only_with_kvm(install):
    install("1.15.1")
    assert choice.choose("auto", "auto")[:3] == ("firecracker", "1.15.1", "kvm")
    assert choice.choose("auto", "tcg").vmm == choice.choose("qemu", "auto").vmm == "qemu"
    with pytest.raises(SandboxError, match="cannot emulate"):
        choice.choose("firecracker", "tcg")
    install("1.15.1", "there is no /dev/kvm")
    assert choice.choose("auto", "auto")[::2] == ("qemu", "tcg")
    with pytest.raises(SandboxError, match="there is no /dev/kvm"):
        choice.choose("firecracker", "auto")


def test_memory_needs_its_series_and_its_cpu(install):
    def check(**changes):
        fields = {"vmm": "firecracker", "version": "1.15.0", "accel": "kvm"}
        fields |= {"host_cpu": accel.host_cpu(), **changes}
        machine = Machine(cpus=1, memory=1, read_only_disks=[], arguments=[], **fields)
        choice.check_restorable(machine, "auto", "auto", "it")

    install("1.15.1")
    check()
    for changes, reason in [({"version": "1.14.1"}, r"1\.14\.1"), ({"host_cpu": "Z80"}, "Z80")]:
        with pytest.raises(CannotRestore, match=f"saved by .*{reason}.* and this is"):
            check(**changes)


@pytest.mark.parametrize(("version", "faulty"), [("1.15.1", 0), ("1.16.0", 1), ("1.16.1", 1)])
def test_doctor_names_the_versions_with_vsock_faults(install, version, faulty):
    install(version)
    done = keelvm("doctor", "--json")
    detail = json.loads(done.stdout)["Firecracker"]["detail"]
    assert (done.returncode, version in detail, "vsock" in detail) == (faulty, True, faulty)
