"""Copies that share their saved memory."""

import hashlib
import os
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm.home import keys, snapshots
from keelvm.vmm import remapping
from qemu_tests.support import check_freed_memory_goes_back, describe, memory_held, saved_mapping
from tests.support import noise, sh

HELD = 24 << 20


@pytest.fixture(autouse=True)
def allowed(home):
    home.mkdir(exist_ok=True)
    if problem := remapping.problem(home):
        pytest.skip(problem)


def mapped_file(box):
    lines = Path(f"/proc/{describe(box.name).vmm_pid}/maps").read_text().splitlines()
    [(access, inode)] = {(line.split()[1], line.split()[4]) for line in lines if "/memory" in line}
    assert access == "rw-p"
    return inode


def checksum(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_copies_hold_only_what_they_change_and_change_nothing_of_each_other():
    data = noise(HELD)
    with Sandbox.start() as box:
        box.files.write("/dev/shm/data", data)
        saved = snapshots.path_of(name := box.snapshot()) / "memory"
    before = checksum(saved)
    with Sandbox.start(snapshot=name) as first, Sandbox.start(snapshot=name) as second:
        assert mapped_file(first) == mapped_file(second) == str(saved.stat().st_ino)
        sh(second, "cat /dev/null")  # The first job reads its programs from the disk.
        held = memory_held(second.name)
        sh(second, "cat /dev/shm/data > /dev/null")
        assert memory_held(second.name) < held + HELD // 2
        assert saved_mapping(describe(second.name).vmm_pid)["Rss"] > HELD

        sh(first, "printf changed | dd of=/dev/shm/data bs=1 seek=5000 conv=notrunc")
        changed = data[:5000] + b"changed" + data[5007:]
        [fork] = first.fork()
        sh(first, "rm /dev/shm/data")
        check_freed_memory_goes_back(first)
        assert checksum(saved) == before
        Sandbox.remove_snapshot(name)
        with fork:
            fork.pause()
            fork.resume()
            assert [one.files.read("/dev/shm/data") for one in (second, fork)] == [data, changed]


@pytest.mark.slow
def test_the_sandboxes_of_different_keys_share_no_page():
    keys.add("one")
    boxes = [Sandbox.start(name) for name in ("one+a", "one+b", "two+a")]
    try:
        boxes[2].snapshot("anyones")
        boxes += [Sandbox.start(name, snapshot="anyones") for name in ("one+c", "two+c")]
        files = [*map(mapped_file, boxes)]
        assert (files[0], len(set(files))) == (files[1], 4)
        assert str(os.stat(snapshots.path_of("anyones") / "memory").st_ino) not in files
    finally:
        keys.remove("one")
        Sandbox.remove_snapshot("anyones")
        for box in boxes:
            box.remove()
