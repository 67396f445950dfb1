"""The formats of what is stored, and pruning it. A failure here strands users' sandboxes."""

import json
import os
import re
import shlex

import pytest

from keelvm import Sandbox, SandboxError
from keelvm.home import prune, snapshots
from keelvm.home.folders import Folder
from keelvm.start.resolve import resolve
from keelvm.vmm import qemu
from keelvm_build import cache, store
from tests.support import keelvm

CONFIG = {
    "format": 1,
    "image": "an-image",
    "source": None,
    "kernel": "debian",
    "harnesses": {},
    "cpus": 1,
    "memory": 1 << 30,
    "disk_size": 256 << 30,
    "vmm": "auto",
    "accel": "auto",
    "privileged": False,
}
MACHINE = {
    "vmm": "qemu",
    "version": "7.2.22",
    "accel": "tcg",
    "host_cpu": "",
    "cpus": 1,
    "memory": 1 << 30,
    "read_only_disks": ["image.sqfs"],
    "arguments": ["keelvm.init"],
}
SNAPSHOT = {
    "format": 1,
    "config": CONFIG,
    "machine": MACHINE,
    "sandbox": "dev",
    "created": 1e9,
    "sizes": {"memory": 1 << 30, "state": 9},
    "forked": False,
}
HARDWARE = """
    -nodefaults -no-user-config -no-reboot -S
    -machine q35,memory-backend=ram,sata=off,smbus=off,smm=off,usb=off,vmport=off
    -accel tcg -cpu max,erms=off,fsrm=off,la57=off -smp 1 -m 1073741824B
    -object memory-backend-file,id=ram,share=on,size=1073741824,mem-path=/proc/self/fd/3
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny -display none -serial stdio
    -kernel vmlinux -initrd initramfs -append 'console=ttyS0 reboot=t panic=-1 keelvm.init'
    -chardev socket,id=qmp,fd=5 -qmp chardev:qmp -chardev socket,id=vsock,fd=4
    -device pcie-root-port,id=pluggable,chassis=1,addr=0x3 -incoming defer
    -drive if=none,id=disk0,format=raw,discard=unmap,werror=report,file=vda.ext4
    -device virtio-blk-pci,drive=disk0,addr=0x4
    -drive if=none,id=disk1,format=raw,readonly=on,file=image.sqfs
    -device virtio-blk-pci,drive=disk1,addr=0x5
"""


@pytest.fixture(autouse=True)
def empty_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))


def sandbox(name, **changes):
    (folder := Folder.named(name)).path.mkdir()
    folder.config_file.write_text(json.dumps(CONFIG | changes))
    return folder


def snapshot(name, **changes):
    (path := snapshots.path_of(name)).mkdir()
    (path / "snapshot.json").write_text(json.dumps(SNAPSHOT | changes))
    return path


def test_a_record_without_an_architecture_is_amd64s_on_any_host(monkeypatch):
    monkeypatch.setenv("KEELVM_ARCH", "arm64")
    saved = snapshots.read(snapshot("saved"))
    assert resolve({}, sandbox("dev").config()).arch == "amd64"
    assert (saved.config.arch, saved.machine.arch) == ("amd64", "amd64")


def test_an_arm64_machine_keeps_its_hardware():
    fields = MACHINE | {"arch": "arm64", "machine_type": "virt"}
    machine = snapshots.read(snapshot("saved", format=2, machine=fields)).machine
    words = qemu.arguments(machine, 3, 4, 5, restoring=True)
    assert [word for word in words if word not in shlex.split(HARDWARE)] == [
        "virt,memory-backend=ram,gic-version=max",
        "neoverse-n1",
        "console=ttyAMA0 panic=-1 keelvm.init",
    ]


def test_format_1_reads_and_gives_the_same_hardware():
    sandbox("dev")
    machine = snapshots.read(snapshot("saved")).machine
    assert qemu.arguments(machine, 3, 4, 5, restoring=True) == shlex.split(HARDWARE)
    assert [(box.name, box.state, box.image) for box in Sandbox.list()] == [
        ("dev", "stopped", "an-image")
    ]
    assert [saved.sandbox for saved in Sandbox.list_snapshots()] == ["dev"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_record_keeps_its_writable_mounts_and_private_addresses(version):
    allow = [{"name": "wiki.test"}, {"name": "*.a.test"}, {"name": "b.test", "route": ["c", 1]}]
    allow += [{"name": "http://*"}, {"name": "cut.test:22", "from_wildcard": True}]
    old = {"format": version, "allow": allow, "mounts": ["/a:/a", "/b:/b:uid=7", "/c:/c:ro"]}
    saved = snapshots.read(snapshot("saved", format=version, config=CONFIG | old))
    for config in (sandbox("dev", **old).config(), saved.config):
        assert config.mounts == ["/a:/a:rw", "/b:/b:rw,uid=7", "/c:/c:ro"]
        meant = "wiki.test,private *.a.test b.test=c:1 http://* cut.test:22"
        assert [*map(str, config.allow)] == meant.split()


def test_a_newer_format_is_refused_and_stops_a_prune(tmp_path):
    folder = sandbox("future", format=4, image={"of": "a new shape"})
    snapshot("future", format=4)
    (tmp_path / "file").write_text("it may be in use")
    digest = store.add(tmp_path / "file")
    for attempt in (
        lambda: Sandbox.start("future"),
        lambda: Sandbox.start(snapshot="future"),
        prune.remove_unused,
    ):
        with pytest.raises(SandboxError, match="format 4, from a newer keelvm"):
            attempt()
    assert folder.config_file.exists()
    assert store.has(digest)


def test_prune_removes_only_what_nothing_uses(tmp_path):
    def part(name, version):
        folder = cache.entry(name, [version], lambda into: (into / "f").write_text(name + version))
        return folder / "f"

    files = {
        name: part("copy_of_your_kernel", name) for name in ("image", "harness", "saved", "unused")
    }
    files |= {"linked": part("kernel", "new"), "old": part("kernel", "old")}
    digests = {name: store.add(path) for name, path in files.items()}
    os.utime(files["old"].parent, (1, 1))
    folder = sandbox("dev", image=digests["image"], harnesses={"h": digests["harness"]})
    store.link(digests["linked"], folder.path / "vmlinux")
    snapshot("saved", config=CONFIG | {"image": digests["saved"]})
    (draft := snapshots.path_of("x").with_name(".draft-left")).mkdir()

    with snapshots.draft() as held:
        done = keelvm("prune")
        assert (held.exists(), draft.exists()) == (True, False)
    assert re.fullmatch(rb"keelvm: freed \d+ KiB\n", done.stderr)
    kept = {"image", "harness", "saved", "linked"}
    assert {name for name, path in files.items() if path.exists()} == {"linked"}
    assert {path.name for path in (tmp_path / "home/store").glob("[!.]*")} == {
        digests[name] for name in kept
    }
