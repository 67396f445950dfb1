"""Guests whose jobs have used up the disk, the memory or the gateway's ports."""

import os
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm_build import ext4, programs
from keelvm_build.host import tools
from qemu_tests.support import describe
from tests.support import eventually, sh
from tests.upstream import NAMES, upstream

API, OTHER, _ = NAMES
# The kernel gives back blocks that it had set aside once the data is written, so go on until then.
FILL_BLOCKS = """
    for size in 1M 4k 4k 4k; do busybox dd if=/dev/zero bs=$size >> /fill; busybox sync; done
    ! busybox mkdir /room
"""
FILL_INODES = "while true > {0}/$$-$((n += 1)); do :; done; true"
LEAK_SYSV = """
    for $size (1 << 20, 4096) {
        while (defined($id = shmget(0, $size, 0600))) { shmwrite($id, "x", 0, $size) }
    }
    print $! + 0;
    while (defined($id = msgget(0, 0600))) { msgsnd($id, pack("q a8000", 1), 0) for 1, 2 }
    for $size (1000, 1) { 1 while defined semget(0, $size, 0600) }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with upstream(tmp_path_factory.mktemp("server")) as state:
        (state.files / "hello").write_text("hello")
        yield state


def vda(name):
    return Path(describe(name).folder, "vda.ext4")


def test_a_full_disk_boots_forks_and_gets_its_gateway(server):
    options = {"disk_size": "256M", "memory": "256M"}
    with Sandbox.start("full", allow=[server.rule()], **options) as box:
        sh(box, FILL_BLOCKS.replace("busybox ", ""))
        box.stop()
    with Sandbox.start("full", allow=[server.rule(), server.rule(OTHER)]) as box:
        sh(box, "rm /usr/share/doc/bash/copyright")  # Its folders are copied up first.
        sh(box, FILL_BLOCKS.replace("busybox ", ""))
        with box.fork()[0] as copy:
            with pytest.raises(OSError, match="No space"):
                copy.configure(hosts={"mine.test": "127.0.0.9"})
            sh(copy, "rm /fill")
            assert sh(copy, f"curl -sS https://{OTHER}/hello") == "hello"
            assert sh(copy, "cat /etc/hostname") == sh(copy, "hostname") != "full\n"
        box.remove()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "has_reserve",
    [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.huge)],
)
def test_a_disk_with_no_block_and_no_inode_boots_again_and_again(
    busybox_image, tmp_path, has_reserve
):
    name = f"exhausted-{has_reserve}".lower()
    with Sandbox.start(name, image=busybox_image, disk_size="256M", memory="256M") as box:
        box.stop()
    for size in (0, 256 << 20):
        os.truncate(vda(name), size)
    tools.run([*ext4.mke2fs(), "-N", "256", vda(name)])  # Quick to use up.
    for round_ in range(6 if has_reserve else 3):
        with Sandbox.start(name) as box:
            if not round_:
                sh(box, "busybox mkdir /many; true > /fill")
            elif has_reserve and round_ == 1:
                sh(box, "busybox rm /bin/sleep")  # It needs a whiteout.
            sh(box, f"{FILL_INODES.format('/many')}; {FILL_BLOCKS}")
            box.stop(force=round_ == 1)
        if not has_reserve and not round_:  # As a release that kept none would have left it.
            moves = [f"ln reserve.{n} upper/taken.{n}\nunlink reserve.{n}" for n in range(48)]
            ext4.change(vda(name), moves, tmp_path)
            assert ext4.space(vda(name)).inodes == 0
    with Sandbox.start(name) as box:
        sh(box, "busybox rm -r /fill /many /bin/cat; echo room > /new")
        box.stop()
    with Sandbox.start(name) as box:
        assert box.files.read("/new") == b"room\n"
        box.stop()
        tools.run([programs.find("e2fsck"), "-fn", vda(name)])
        box.remove()


@pytest.mark.parametrize("memory", ["192M", pytest.param("1G", marks=pytest.mark.huge)])
def test_jobs_run_when_all_that_outlives_them_in_memory_is_full(memory):
    with Sandbox.start(memory=memory, privileged=True) as box:  # So that /dev is writable too.
        for folder in ("/dev/shm", "/run", "/run/lock", "/dev"):
            script = f"cat /dev/zero > {folder}/x; {FILL_INODES.format(folder)}"
            assert box.run(script, timeout=100).stderr.count(b"No space left") == 2
        assert sh(box, ["perl", "-e", LEAK_SYSV], timeout=100) == "28"
        assert sh(box, ["python3", "-c", "print('hi')"], timeout=100) == "hi\n"
        sh(box, "rm /dev/urandom")
        box.configure()
        assert box.files.stat("/dev/shm/x").size > (350 if memory == "1G" else 15) << 20


@pytest.mark.slow
def test_the_gateway_comes_up_once_its_ports_and_files_are_free(server):
    squat = """
import socket, time
held = socket.create_server(("", 443)), socket.socket(type=socket.SOCK_DGRAM)
held[1].bind(("", 53))
print("up", flush=True)
time.sleep(600)
"""
    with Sandbox.start(memory="256M", privileged=True) as box:
        sh(box, "echo 0 > /proc/sys/user/max_net_namespaces")  # So the gateway needs those ports.
        squatter = box.spawn(["python3", "-c", squat])
        next(squatter.lines())
        anchor = "/usr/local/share/ca-certificates/keelvm.crt"
        sh(box, f"rm /etc/hosts; mkdir -p /etc/hosts {anchor}")
        box.allow(server.rule())
        assert "127.0.0.2" in box.files.read_text("/etc/resolv.conf")
        with pytest.raises(IsADirectoryError):
            box.configure(hosts={"mine.test": "127.0.0.9"}, hostname="renamed")
        with pytest.raises(IsADirectoryError):
            box.configure(ca=server.ca.read_text())
        assert box.files.read("/etc/hostname") == b"renamed\n"
        sh(box, f"rmdir /etc/hosts {anchor}")
        squatter.kill()
        eventually(lambda: box.files.exists(anchor))  # With no job's start to prompt it.
        assert sh(box, f"curl -sS https://{API}/hello") == "hello"
        assert "mine.test" not in box.files.read_text("/etc/hosts")
