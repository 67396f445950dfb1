"""The cache, the wheel and harness disks."""

import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from keelvm_build import cache, disks, runtime
from tests.support import keelvm

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KEELVM_CACHE", str(tmp_path / "cache"))


def test_a_part_is_built_once_for_each_content_of_its_inputs(tmp_path):
    builds = []

    def build(into):
        builds.append(into)
        time.sleep(0.1)
        (into / "part").write_text(source.read_text())

    def get(_=None):
        return (cache.entry("part", [source], build) / "part").read_text()

    (source := tmp_path / "source").write_text("one")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get, range(4))) == ["one"] * 4
    source.write_text("two")
    assert (get(), len(builds)) == ("two", 2)


def test_a_killed_build_leaves_no_entry_and_is_cleared_by_the_next():
    script = (
        "import os; from keelvm_build import cache;"
        "cache.entry('part', [], lambda into: [(into / 'half').touch(), os.kill(os.getpid(), 9)])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -9
    entry = cache.entry("part", [], lambda into: (into / "whole").touch())
    assert os.listdir(entry) == ["whole"]
    assert sorted(os.listdir(cache.folder())) == [".part.lock", entry.name]


def test_the_guest_gets_the_locked_versions():
    guest = {line for line in runtime._REQUIREMENTS.read_text().splitlines() if line[0] != "#"}
    assert guest <= set((ROOT / "requirements.lock").read_text().splitlines())


def test_the_wheel_holds_the_builder(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"keelvm_build/guest-requirements.txt", "initd/linux/syscalls.py"} <= set(
            wheel.namelist()
        )


def test_the_same_folder_builds_to_the_same_harness(tmp_path):
    (folder := tmp_path / "-a folder").mkdir()
    (folder / "harness.toml").write_text('name = "t"\nmount = "/opt//t/"\n')
    assert keelvm("build", "harness", "-o", "one", "--", folder.name, cwd=tmp_path).returncode == 0
    os.utime(folder / "harness.toml", (5, 5))
    disks.harness(folder, tmp_path / "two")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    assert disks.read_manifest(tmp_path / "one").mount_point == "/opt/t"


def test_a_failed_harness_build_keeps_the_old_file(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "old").write_text("old")
    done = keelvm("build", "harness", tmp_path / "source", "-o", tmp_path / "old")
    assert (done.returncode, (tmp_path / "old").read_text()) == (1, "old")
    assert b"harness.toml" in done.stderr
