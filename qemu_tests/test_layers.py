"""Disks in layers and freed memory, under a real QEMU."""

import hashlib
from pathlib import Path

import pytest

from keelvm import Sandbox
from keelvm.home import snapshots
from keelvm.vmm import layers
from keelvm.vmm.machine import MEMORY
from keelvm_build import programs
from keelvm_build.host import tools
from qemu_tests.support import check_freed_memory_goes_back, describe
from tests.support import eventually, keelvm, noise, sh

MB = 1 << 20


def chain(box):
    return layers.chain(Path(describe(box.name).folder))


def space(*files):
    return sum(file.stat().st_blocks * 512 for file in files)


def test_a_used_guest_gives_memory_back_saves_little_and_shares_its_disk(busybox_image):
    with Sandbox.start(image=busybox_image) as box:
        box.files.write("/piece", piece := noise(MB))
        sh(box, "for i in $(seq 200); do cat /piece; done > /big")

        def saves_less_than_the_file():
            saved = space(snapshots.path_of(box.snapshot("used")) / MEMORY)
            Sandbox.remove_snapshot("used")
            return saved < 200 * MB

        eventually(saves_less_than_the_file, 120)  # The guest reports freed pages at its own pace.
        with box.fork()[0] as copy:
            *shared, own = chain(copy)
            assert all(map(Path.samefile, shared, chain(box)))
            assert space(own) < 200 * MB < space(*shared)
            sh(box, "echo changed | dd of=/big bs=1M seek=199 conv=notrunc,fsync")
            assert copy.files.read("/big", offset=198 * MB) == piece * 2
            check_freed_memory_goes_back(copy)


@pytest.mark.slow
def test_a_disk_stays_whole_through_merges_a_prune_and_growth(busybox_image, tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path / "home"))
    hashes, depths = [], []

    def assert_whole(guest, rounds):
        assert sh(guest, "md5sum /f??").split()[::2] == hashes[:rounds]
        assert guest.files.read("/latest") == b"%02d" % (rounds - 1)

    def prune():
        with monkeypatch.context() as patch:
            patch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))  # Other tests use the real one.
            keelvm("prune", check=True)

    options = {"image": busybox_image, "memory": "256M", "disk_size": "512M"}
    with Sandbox.start("deep", **options) as box:
        sh(box, "dd if=/dev/zero bs=1M count=40 | tr '\\0' x > /deleted")
        for number in range(rounds := layers.MAX_DEPTH + 2):
            box.files.write(f"/f{number:02}", data := noise(100_000, number), sync=False)
            hashes.append(hashlib.md5(data).hexdigest())
            sh(box, f"printf {number:02} | dd of=/latest conv=notrunc")  # One block, in each layer.
            box.snapshot(f"s{number}")
            depths.append(len(chain(box)))
        assert depths[-1] < max(depths) == layers.MAX_DEPTH
        for number in (layers.MAX_DEPTH - 2, rounds - 1):  # From before the merge, and after it.
            with Sandbox.start(snapshot=f"s{number}", cold=number < rounds - 1) as copy:
                assert_whole(copy, number + 1)
        sh(box, "rm /deleted; sync")

        # A paused sandbox, of which the bottom layer is still a snapshot's.
        box.pause()
        for number in range(1, rounds):
            Sandbox.remove_snapshot(f"s{number}")
        prune()
        assert len(chain(box)) == 2
        box.resume()
        assert_whole(box, rounds)

    Sandbox.start("grown", snapshot="s0").stop()
    with Sandbox.start("grown", disk_size="2G") as grown:
        assert grown.info().disk.total > 1800 * MB
        assert sh(grown, "cat /latest; wc -c < /deleted") == f"00{40 * MB}\n"
        assert len(chain(grown)) == 1
        grown.remove()

    Sandbox.remove_snapshot("s0")
    before = space(*chain(box))
    prune()
    [disk] = chain(box)
    assert space(disk) < before - 30 * MB
    tools.run([programs.find("e2fsck"), "-fn", disk])
    with Sandbox.start("deep") as box:
        assert_whole(box, rounds)
        box.remove()
