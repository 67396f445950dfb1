"""The persistent disk: crashes, damage, growth, space, and what it is bound to."""

import os
import shutil
import signal
import subprocess
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import vsock_rpc
from keelvm import Sandbox, SandboxError
from keelvm_build import ext4, programs
from keelvm_build.host import tools
from qemu_tests import manual
from qemu_tests.support import ARCH, describe, make_busybox_root, make_harness
from tests import images
from tests.images import entry
from tests.support import eventually, keelvm, noise, sh


def vda(name):
    return Path(describe(name).folder, "vda.ext4")


@pytest.mark.huge
def test_each_acknowledged_write_outlives_a_kill_of_the_vmm(busybox_image):
    name, rounds, acknowledged = "crashed", 5, {}
    for round_ in range(rounds + 1):
        with Sandbox.start(name, image=busybox_image) as box:
            assert {path: box.files.read(path) for path in acknowledged} == acknowledged
            if round_ == rounds:
                assert b"damaged" not in keelvm("console", name).stdout
                break
            killer = threading.Timer(round_ / 9, os.kill, (describe(name).vmm_pid, signal.SIGKILL))
            with suppress(vsock_rpc.GuestLost):
                for number in range(10**6):
                    data = noise(5000, path := f"/{round_}/{number}")
                    box.files.write(path, data)
                    acknowledged[path] = data
                    if number == 5:
                        killer.start()
        assert b"needs_recovery" in ext4.query(vda(name), "stats -h")


@pytest.mark.slow
def test_a_damaged_disk_is_checked_and_grown_and_gives_space_back(busybox_image):
    with Sandbox.start("mended", image=busybox_image, disk_size="256M") as box:
        box.files.write("/kept", "kept")
    ext4.change(vda("mended"), ["sif upper/kept links_count 7", "ssv state 2"], Path())
    with Sandbox.start("mended", disk_size="2G") as box:
        assert b"/dev/vda is marked as damaged" in keelvm("console", "mended").stdout
        assert sh(box, "cat /kept; busybox stat -c %h /kept") == "kept1\n"
        assert box.info().disk.total > 1800 << 20
        sh(box, "busybox dd if=/dev/zero of=/big bs=1M count=300 conv=fsync")
        assert vda("mended").stat().st_blocks * 512 > 300 << 20
        sh(box, "busybox rm /big; busybox sync")
        eventually(lambda: vda("mended").stat().st_blocks * 512 < 50 << 20)
    tools.run([programs.find("e2fsck"), "-fn", vda("mended")])
    with pytest.raises(SandboxError, match="2 GiB, and cannot shrink"):
        Sandbox.start("mended", disk_size="1G")


@pytest.mark.slow
def test_a_large_disk_takes_no_more_of_the_guests_memory(busybox_image):
    with Sandbox.start(image=busybox_image, disk_size="1T", warm=False) as box:
        # That thread of ext4's would read the bitmaps, seconds after the mount, and then end.
        eventually(lambda: "ext4lazyinit" not in sh(box, "cat /proc/[0-9]*/comm; true"), 120)
        cached = int(sh(box, "busybox grep 'Inactive(file)' /proc/meminfo").split()[1]) << 10
        assert cached < 48 << 20


def test_a_flush_in_the_guest_is_one_on_the_host(busybox_image, tmp_path):
    with Sandbox.start(image=busybox_image, warm=True) as box:
        command = ["strace", "-fye", "trace=fsync,fdatasync", "-o", tmp_path / "calls"]
        command += ["-p", str(describe(box.name).vmm_pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as tracer:
            if b"attached" not in (said := tracer.stderr.readline()):
                pytest.skip(f"QEMU cannot be traced here: {said}")
            sh(box, "echo data | busybox dd of=/f conv=fsync")
            tracer.terminate()
    assert "vda.ext4>" in (tmp_path / "calls").read_text()


def test_a_root_disk_is_booted_as_a_copy(tmp_path):
    mine = manual.make_own_root(tmp_path)
    before = mine.read_bytes()
    (tmp_path / "vm.toml").write_text('root_disk = "mine.ext4"\ndisk_size = "1G"\n')
    assert keelvm("start", "own", "--config", tmp_path / "vm.toml").returncode == 0
    with Sandbox.connect("own") as box:
        info = box.info()
        assert [mount.type for mount in info.mounts if mount.path == b"/"] == ["ext4"]
        assert info.disk.total > 900 << 20
        assert sh(box, "echo new > /new; cat /modules/mine.ko") == "not a module"
        box.stop()
    assert ext4.query(vda("own"), "cat /new") == b"new\n"
    assert mine.read_bytes() == before
    with pytest.raises(SandboxError, match="not an ext4"):
        Sandbox.start(root_disk=tmp_path / "vm.toml")


@pytest.mark.slow
def test_a_sandbox_stays_on_its_image_and_exports_to_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    busybox = (make_busybox_root(tmp_path / "root") / "bin/busybox").read_bytes()
    layer = [entry("bin/busybox", busybox, mode=0o755), images.symlink("bin/sh", "busybox")]
    layer += [entry("etc/passwd", b"app:x:7:8::/home/app:/bin/sh\n"), entry("srv", uid=7)]
    layer += [entry("removed", b"")]
    settings = ["--config.env=PATH=/bin", "--config.env=A=image", "--config.user=app"]
    settings += [f"--architecture={ARCH.name}"]
    source = images.oci_layout(tmp_path, [layer], *settings, "--config.workingdir=/srv")
    harness = make_harness(tmp_path, "h", "/opt/h", {}, 'path = "bin"')
    login = "echo $A $PATH $PWD $HOME $(busybox id -u)"
    with images.registry(images.registry_program(), tmp_path) as host:
        images.push(source, reference := f"{host}/app:1")
        box = Sandbox.start("bound", image=reference, harnesses=[harness])
        images.tool("umoci", "config", "--image", source[4:], "--config.env=A=moved")
        images.push(source, reference)
        with box:
            assert sh(box, login) == "image /opt/h/bin:/bin /srv /home/app 7\n"
            assert sh(box, "echo $A $PWD", env={"A": "caller"}, user="root") == "caller /srv\n"
            box.files.write("mine", "made by app")
            box.files.set_xattr("mine", "user.note", b"\xff")
            sh(box, "echo end | busybox dd of=sparse bs=1M seek=64")
            sh(box, "busybox ln /srv/mine /srv/twin; busybox rm /removed", user="root")

        # With no store, and though the tag has moved on.
        shutil.rmtree(tmp_path / "home/store")
        with Sandbox.start("bound", image=reference) as box:
            assert sh(box, "echo $A; busybox cat mine") == "image\nmade by app"
            box.export(tmp_path / "live.tar")

    assert keelvm("export", "bound", "-o", tmp_path / "root.tar").returncode == 0
    assert describe("bound").state == "stopped"
    with tarfile.open(tmp_path / "root.tar") as tar, tarfile.open(tmp_path / "live.tar") as live:
        names = set(tar.getnames())
        assert names == set(live.getnames()) >= {"bin/busybox", "proc", "opt/h", "srv/twin"}
        assert tar.getmember("srv/sparse").issparse()
        assert not names & {"removed", "proc/1", "opt/h/harness.toml"}
    assert keelvm("build", "image", tmp_path / "root.tar", "-o", tmp_path / "new").returncode == 0
    with Sandbox.start(image=tmp_path / "new") as box:
        assert sh(box, login) == "image /bin /srv /home/app 7\n"
        assert sh(box, "busybox stat -c '%h %u:%g' twin") == "2 7:8\n"
        assert box.files.read("sparse", offset=(64 << 20) - 1) == b"\0end\n"
        assert box.files.xattrs("mine") == {"user.note": b"\xff"}
