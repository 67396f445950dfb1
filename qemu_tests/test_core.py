"""What each VMM must do. test_nested.py runs this file again under Firecracker."""

import hashlib
import os
import time

import pytest

from keelvm import Sandbox
from qemu_tests.support import describe, make_harness
from tests.support import noise, seq, sh

VMM = os.environ.get("KEELVM_TEST_VMM", "qemu")
KERNEL = os.environ.get("KEELVM_TEST_KERNEL", "debian")
STANDSTILL = 3  # Longer than the clock may be off.

SERVICE = """
path = "bin"
command = "echo $TOKEN > /run/token; exec sleep 9999"
ready = { file = "/run/token" }
"""


@pytest.fixture(scope="module")
def options(busybox_image, tmp_path_factory):
    files = {"bin/greet": "#!/bin/sh\necho hello\n"}
    harness = make_harness(tmp_path_factory.mktemp("core"), "app", "/opt/app", files, SERVICE)
    return {
        "image": busybox_image,
        "harnesses": [harness],
        "harness_env": {"app": {"TOKEN": "first"}},
        "memory": "256M",
        "vmm": VMM,
        "kernel": KERNEL,
    }


@pytest.fixture(scope="module")
def booted(options):
    Sandbox.start("core", wait=True, **options).close()
    yield
    Sandbox.connect("core", stopped_ok=True).remove()


@pytest.fixture
def box(booted):
    with Sandbox.connect("core") as box:
        yield box


def assert_clock_is_right(box):
    before = time.time()
    seen = int(sh(box, ["busybox", "date", "+%s"]))
    assert int(before) - 1 <= seen <= time.time() + 1


def test_it_boots_under_that_vmm(box):
    assert (describe("core").vmm, box.info().pid, box.info().hostname) == (VMM, 1, "core")
    assert_clock_is_right(box)


def test_jobs(box):
    result = box.run("busybox seq 20000; cat >&2; exit 3", input=b"in")
    assert (result.stdout, result.stderr, result.exit_code) == (seq(20000), b"in", 3)
    assert box.run(["sleep", "99"], timeout=0.5).outcome == "timed_out"


def test_files(box):
    data = noise(3 << 20)
    box.files.write("/data", data)
    assert sh(box, "busybox md5sum /data").split()[0] == hashlib.md5(data).hexdigest()
    assert box.files.read("/data") == data


def test_a_harness(box):
    assert sh(box, "greet; cat /run/token") == "hello\nfirst\n"
    assert [service.state for service in box.services()] == ["ready"]


def test_a_copy_of_a_snapshot_is_its_own_and_the_source_goes_on(box):
    job = box.spawn(["cat"], stdin=True)
    sh(box, "echo before > /file")
    name = box.snapshot()
    assert_clock_is_right(box)
    sh(box, "echo source >> /file")
    time.sleep(STANDSTILL)
    token = {"app": {"TOKEN": "second"}}
    with Sandbox.start("copy", snapshot=name, harness_env=token, wait=True) as copy:
        Sandbox.remove_snapshot(name)
        assert_clock_is_right(copy)
        assert sh(copy, "busybox hostname; cat /file /run/token") == "copy\nbefore\nsecond\n"
        assert copy.info().boot != box.info().boot
        inherited = copy.attach(job.id)
        assert inherited.info().detached
        inherited.stdin.write("to the copy\n")
        assert next(inherited.lines()) == "to the copy"
        copy.remove()
    job.stdin.write("to the source\n")
    job.stdin.close()
    assert job.wait().stdout == b"to the source\n"
    assert sh(box, "cat /file /run/token") == "before\nsource\nfirst\n"


def test_a_pause_keeps_jobs_and_no_vm(box):
    job = box.spawn(["cat"], stdin=True)
    box.pause()
    assert (describe("core").state, describe("core").vmm_pid) == ("paused", None)
    time.sleep(STANDSTILL)
    box.resume()
    assert_clock_is_right(box)
    job.stdin.write("still here")
    job.stdin.close()
    assert job.wait().stdout == b"still here"


def test_files_outlive_a_shutdown_which_ends_the_vmm(box, caplog):
    sh(box, "echo unsynced > /kept")
    box.stop()
    assert "killed" not in caplog.text
    with Sandbox.start("core") as again:
        assert sh(again, ["cat", "/kept"]) == "unsynced\n"
