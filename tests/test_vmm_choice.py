"""Choosing and checking a VMM, with scripts that only describe themselves."""

import json
import os

import pytest

from keelvm import CannotRestore, SandboxError
from keelvm.vmm import choice, qemu
from keelvm.vmm.machine import Machine
from keelvm_build import accel
from keelvm_build.architectures import AMD64, HOST
from keelvm_build.host.tools import BuildError
from keelvm_build.qemu import find
from tests.images import FOREIGN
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
        fields = {"vmm": "firecracker", "version": "1.15.0", "accel": "kvm", "arch": HOST.name}
        fields |= {"host_cpu": accel.host_cpu(), **changes}
        machine = Machine(cpus=1, memory=1, read_only_disks=[], arguments=[], **fields)
        choice.check_restorable(machine, "auto", "auto", "it")

    install("1.15.1")
    check()
    for changes, reason in [({"version": "1.14.1"}, r"1\.14\.1"), ({"host_cpu": "Z80"}, "Z80")]:
        with pytest.raises(CannotRestore, match=f"saved by .*{reason}.* and this is"):
            check(**changes)
    check(cpu_features=accel.cpu_features())
    with pytest.raises(CannotRestore, match=r"(?s)a CPU with avx1024, unlike this one.*--cold"):
        check(cpu_features=[*accel.cpu_features(), "avx1024"])


@pytest.mark.parametrize(("version", "faulty"), [("1.15.1", 0), ("1.16.0", 1), ("1.16.1", 1)])
def test_doctor_names_the_versions_with_vsock_faults(install, version, faulty):
    install(version)
    done = keelvm("doctor", "--json")
    detail = json.loads(done.stdout)["Firecracker"]["detail"]
    assert (done.returncode, version in detail, "vsock" in detail) == (faulty, True, faulty)


@pytest.fixture
def install_qemu(tmp_path, monkeypatch):
    def install(version, without=""):
        answers = {
            "--version": f"echo QEMU emulator version {version}",
            "-machine help": f"echo {HOST.board.type} A machine",
            "-device vhost": "echo vhost-user-vsock-pci options:",
            "-netdev help": "echo user",
            "-bios": f"exit {HOST.board.probe[2]}",
        }
        if without == "-sandbox":
            answers = {without: "echo -sandbox support is not enabled >&2; exit 1"} | answers
        elif without:
            answers[without] = (
                "echo vhost-user; exit 1" if without == "-bios" else "echo vhost-user"
            )
        cases = "".join(f"*'{words}'*) {answer};;\n" for words, answer in answers.items())
        program = tmp_path / f"a qemu, {os.urandom(4).hex()}"
        program.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}esac\n')
        program.chmod(0o755)
        monkeypatch.setenv("KEELVM_QEMU", str(program))
        return program

    return install


def test_keelvm_qemu_picks_the_program(install_qemu, monkeypatch):
    program = install_qemu("9.9.9")
    monkeypatch.chdir(program.parent)
    monkeypatch.setenv("KEELVM_QEMU", f"./{program.name}")
    assert (find().path, choice.choose("qemu", "tcg").version) == (str(program), "9.9.9")
    program.chmod(0o644)
    with pytest.raises(BuildError, match=r"KEELVM_QEMU is .* not a program"):
        choice.choose("qemu", "tcg")


def test_the_other_architecture_is_only_emulated_by_the_qemu_beside_ours(install, install_qemu):
    install("1.15.1")
    beside = install_qemu("9.9.9")
    beside.rename(beside.with_name(FOREIGN.qemu))
    install_qemu("8.8.8")
    assert choice.choose("auto", "auto", FOREIGN) == ("qemu", "9.9.9", "tcg", "")
    for vmm, asked, name in [("firecracker", "auto", "Firecracker"), ("auto", "kvm", "KVM")]:
        with pytest.raises(SandboxError, match=f"{name} cannot run an {FOREIGN.name} guest"):
            choice.choose(vmm, asked, FOREIGN)


@pytest.mark.skipif(HOST is not AMD64, reason="no upgrade has been tried with an arm64 machine")
@pytest.mark.parametrize(
    ("versions", "accelerator", "machine_type"),
    [
        ("10.0.2 10.0.13", "tcg", "q35"),
        ("7.2.22 10.0.13", "tcg", "pc-q35-7.2"),
        ("7.2.22 10.0.13 11.1.4 11.1.5", "tcg", "pc-q35-7.2"),
        ("7.2.22 10.0.13", "kvm", None),
        ("7.2.22 8.2.2", "tcg", None),
        ("7.2.22 11.1.4 10.0.13", "tcg", None),
        ("10.0.13 11.1.4", "tcg", None),
    ],
)
def test_memory_follows_the_tested_upgrades_of_qemu(
    install_qemu, monkeypatch, versions, accelerator, machine_type
):
    def restore(machine, version):
        install_qemu(version)
        return choice.check_restorable(machine, "auto", "auto", "it")

    monkeypatch.setattr(accel, "kvm_problem", lambda: None)
    first, *between, last = versions.split()
    install_qemu(first)
    chosen = choice.choose("qemu", accelerator)._asdict()
    machine = Machine(**chosen, cpus=1, memory=1, read_only_disks=[], arguments=[])
    for version in between:
        machine = restore(machine, version)
    if machine_type:
        machine = restore(machine, last)
        words = qemu.arguments(machine, 3, 4, 5, restoring=True)
        assert words[words.index("-machine") + 1].startswith(f"{machine_type},")
        assert machine.version == last
    else:
        with pytest.raises(CannotRestore, match=f"saved by qemu {machine.version} .* qemu {last}"):
            restore(machine, last)


@pytest.mark.parametrize(
    ("version", "without", "status", "words"),
    [
        ("10.0.13", "", "ok", "10.0.13"),
        ("6.2.0", "", "problem", "7.2 or later"),
        ("10.0.13", "-sandbox", "problem", "-sandbox"),
        ("10.0.13", "-machine help", "problem", HOST.board.type),
        ("10.0.13", "-device vhost", "problem", "vhost-user-vsock-pci"),
        ("10.0.13", "-bios", "problem", "test guest"),
        ("10.0.13", "-netdev help", "problem", "user networking"),
    ],
)
def test_doctor_names_what_a_qemu_lacks(install_qemu, version, without, status, words):
    install_qemu(version, without)
    finding = json.loads(keelvm("doctor", "--json").stdout)["QEMU"]
    assert (finding["status"], words in finding["detail"]) == (status, True)


def test_a_large_guest_reports_no_more_blocks_than_firecracker_can_map():
    def blocks_in_kb(vmm):
        chosen = choice.Choice(vmm, "1.15.1", "kvm")
        return [4 << chosen.reporting_order(mb << 20) for mb in (256, 1024, 1025, 8192, 1 << 20)]

    assert blocks_in_kb("qemu") == [32] * 5
    assert blocks_in_kb("firecracker") == [32, 32, 64, 256, 4096]
