"""A disk in layers, written and read by QEMU's own tools."""

import itertools
import os
import shutil
import subprocess

import pytest

from keelvm import BootError
from keelvm.vmm import layers
from tests.fakes import steps

SIZE = 4 << 20
BLOCK = 4096


def write(folder, block, byte, count=1):
    top = layers.top(folder)
    command = f"write -P {byte} {block * BLOCK} {count * BLOCK}"
    done = ["qemu-io", "-f", layers.format_of(top), "-c", command, top]
    subprocess.run(done, check=True, stdout=subprocess.DEVNULL)


def first_bytes(folder):
    """Of each of the disk's first blocks."""
    layers.copy(folder, whole := folder.parent / "whole")
    assert whole.stat().st_size == SIZE
    return list(whole.read_bytes()[: 5 * BLOCK : BLOCK])


def names(folder):
    return [layers.name_of(file) for file in layers.chain(folder)]


def snapshot(folder, name):
    (saved := folder.with_name(name)).mkdir()
    layers.add_top(folder)
    layers.link(layers.chain(folder)[:-1], saved)
    layers.tidy(folder)
    return saved


def four_layers(parent):
    """Each overwrites a part of the one below. Returns the disk, and its three snapshots."""
    (folder := parent / "a disk: 1,2").mkdir(parents=True)
    (folder / "vda.ext4").write_bytes(bytes(SIZE))
    write(folder, 0, 1, 4)
    saved = []
    for number in (1, 2, 3):
        saved.append(snapshot(folder, f"saved{number}"))
        write(folder, number, number + 1, 4 - number)
    return folder, saved


def test_a_snapshot_keeps_its_content_whatever_else_is_written_or_removed(tmp_path):
    folder, saved = four_layers(tmp_path)
    assert first_bytes(folder) == [1, 2, 3, 4, 0]
    assert not (folder / "vda.ext4").exists()  # It would be out of date.
    shutil.rmtree(folder)
    shutil.rmtree(saved[1])
    assert (names(saved[0]), first_bytes(saved[0])) == (["vda.ext4"], [1, 1, 1, 1, 0])
    assert first_bytes(saved[2]) == [1, 2, 3, 3, 0]


def test_a_raw_disk_that_looks_like_qcow2_stays_raw(tmp_path):
    folder, _ = four_layers(tmp_path)
    (other := tmp_path / "other").mkdir()
    (other / "vda.ext4").write_bytes(layers.top(folder).read_bytes().ljust(SIZE, b"\0"))
    snapshot(other, "saved")
    assert first_bytes(other)[0] == ord("Q")


@pytest.mark.parametrize(
    ("change", "kept", "left"),
    [
        (layers.flatten, 3, ["vda.ext4"]),
        (layers.merge_unshared, 0, ["vda.ext4"]),
        (layers.merge_unshared, 1, ["layers/0.raw", "layers/1.qcow2"]),
    ],
)
def test_a_change_that_is_cut_short_at_any_step_loses_nothing(
    tmp_path, monkeypatch, change, kept, left
):
    class Killed(BaseException):
        pass

    def report(step):
        if next(count) >= last:  # Nor does any cleanup run.
            raise Killed

    monkeypatch.setattr(steps, "report", report)
    for last in itertools.count():
        folder, saved = four_layers(tmp_path / str(last))
        for path in saved[kept:]:
            shutil.rmtree(path)
        count = itertools.count()
        steps.Audit.listener = steps.report_changes
        try:
            change(folder)
            break
        except Killed:
            pass
        finally:
            steps.Audit.listener = None
            assert first_bytes(folder) == [1, 2, 3, 4, 0]
            layers.tidy(folder)
            assert first_bytes(folder) == [1, 2, 3, 4, 0]
            assert all(first_bytes(path) == [1, 1, 1, 1, 0] for path in saved[:kept][:1])
    assert last > 3
    assert names(folder) == left


def test_a_merge_leaves_a_large_layer_alone(tmp_path):
    folder, _ = four_layers(tmp_path)
    subprocess.run(["fallocate", "--length", "32M", large := layers.top(folder)], check=True)
    while not (base := layers.base_for_merge(folder)):
        layers.add_top(folder)
    assert (len(names(folder)), base) == (layers.MAX_DEPTH, large)


@pytest.mark.parametrize("name", ["0.raw", "2.qcow2"])
@pytest.mark.parametrize("damage", ["unlink", "cut"])
def test_a_missing_or_truncated_layer_is_named(tmp_path, name, damage):
    folder, _ = four_layers(tmp_path)
    layer = folder / "layers" / name
    layer.unlink() if damage == "unlink" else layer.write_bytes(layer.read_bytes()[:20])
    with pytest.raises(BootError, match=f"{name} is missing or truncated"):
        layers.chain(folder)


@pytest.mark.parametrize("change", [layers.flatten, layers.merge_unshared])
def test_a_layer_that_has_lost_its_end_is_not_merged_as_zeros(tmp_path, change):
    folder, saved = four_layers(tmp_path)
    write(folder, 100, 9, 400)
    cut = layers.top(folder)
    layers.add_top(folder)
    for path in saved:
        shutil.rmtree(path)
    os.truncate(cut, cut.stat().st_size - (1 << 20))
    with pytest.raises(BootError, match=f"damaged: .*{cut.name}"):
        change(folder)
    assert len(names(folder)) == 5


def test_a_merge_that_might_fill_the_host_is_not_begun(tmp_path, monkeypatch):
    folder, saved = four_layers(tmp_path)
    for path in saved:
        shutil.rmtree(path)
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    with pytest.raises(OSError, match="merging its layers takes"):
        layers.merge_unshared(folder)
    assert len(names(folder)) == 4
