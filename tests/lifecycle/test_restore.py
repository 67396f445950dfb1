"""Going back to a snapshot in place, on the fake driver."""

import subprocess
import sys

import anyio
import anyio.lowlevel
import pytest

from keelvm import CannotRestore, NoSuchSnapshot, Sandbox, SandboxError, linux
from keelvm.home.folders import Folder
from keelvm.start import handover
from keelvm.vmm import layers
from qemu_tests.support import alive, describe, processes_of
from tests.lifecycle.support import BOTH, assert_no_leftovers, contents, start, states, used
from tests.support import eventually


def has(box, path):
    try:
        return box.files.read(path) == b"later"
    except FileNotFoundError:
        return False


def changed_since_its_snapshot(name, **options):
    box = used(name, **options)
    box.snapshot("before")
    box.files.write("/later", "later")
    box.files.write("/run/later", "later")
    return box


@pytest.mark.parametrize("state", ["running", "paused", "stopped"])
def test_each_handle_sees_the_snapshot_under_the_same_name(host, state):
    with changed_since_its_snapshot("dev") as box, Sandbox.connect("dev") as other:
        assert has(other, "/later")
        old, created = processes_of("dev"), describe("dev").created
        if state == "paused":
            box.pause()
        elif state == "stopped":
            Sandbox.connect("dev").stop()
        box.restore("before")
        for handle in (box, other):
            assert (has(handle, "/later"), has(handle, "/run/later")) == (False, False)
            assert (contents(handle), handle.files.read("/run/hostname")) == (BOTH, b"dev")
        assert (states(), describe("dev").created) == ({"dev": "running"}, created)
        eventually(lambda: not any(map(alive, old)))
        assert_no_leftovers(host.home)
    assert states() == {"dev": "stopped"}  # The handle that booted it still stops it.


def test_the_settings_the_time_left_the_ports_and_the_log_are_not_the_snapshots():
    with changed_since_its_snapshot("dev", allow=["old.example.com"], ports=["80"]) as box:
        box.stop()
    with Sandbox.start("dev", labels={"a": "b"}, allow=["new.example.com"], lifetime=500) as box:
        box.extend(5000)
        box.files.write("/run/refused", "refused.example.com")
        log, before = box.egress_log(), describe("dev")
        box.restore("before")
        after = describe("dev")
        assert (after.labels, after.ports, after.lifetime) == ({"a": "b"}, before.ports, 500)
        assert after.ends_at == pytest.approx(before.ends_at, abs=100)
        assert box.files.read("/run/allowed") == b"new.example.com"
        assert box.egress_log() == log != []


@pytest.mark.parametrize("step", ["vmm.spawn", "vmm.start", "vmm.thaw", "guest.configure"])
def test_a_failure_leaves_the_same_vm_running(host, step):
    with changed_since_its_snapshot("dev") as box:
        before = processes_of("dev")
        host.fail(step, always=True)
        with pytest.raises(CannotRestore):
            box.restore("before")
        host.on_step = lambda name, pid: None
        with pytest.raises(NoSuchSnapshot):
            box.restore("missing")
        assert (processes_of("dev"), has(box, "/run/later")) == (before, True)
        assert_no_leftovers(host.home)


def test_cold_boots_the_snapshots_disk():
    with changed_since_its_snapshot("dev") as box:
        box.restore("before", cold=True)
        assert (contents(box), has(box, "/later")) == ({"disk"}, False)


def test_a_throwaway_stays_its_owners(host):
    with changed_since_its_snapshot(None) as box:
        with Sandbox.connect(box.name) as other, pytest.raises(SandboxError, match="whoever"):
            other.restore("before")
        box.restore("before")
        box.pause()
        assert states() == {box.name: "paused"}  # A listing sweeps those that have no owner.
        box.resume()
        assert (contents(box), has(box, "/later")) == (BOTH, False)
    assert states() == {}
    assert_no_leftovers(host.home)


@pytest.mark.parametrize("is_killed_early", [False, True])
def test_a_named_sandbox_outlives_the_process_that_restored_it(monkeypatch, is_killed_early):
    if is_killed_early:  # Just after the swap.
        monkeypatch.setattr(handover.Restore, "_finish", lambda self: anyio.lowlevel.checkpoint())
    with changed_since_its_snapshot("dev", lifetime=500) as box:
        old = processes_of("dev")
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as owner:
            pidfd_open = linux.pidfd_open
            monkeypatch.setattr("keelvm.linux.pidfd_open", lambda pid: pidfd_open(owner.pid))
            box.restore("before")
            throwaway = start()
            owner.kill()
        eventually(lambda: throwaway.name not in states())
        eventually(lambda: describe("dev").ends_at and not any(map(alive, old)))
        assert contents(box) == BOTH


def test_many_snapshots_keep_the_disk_shallow_and_each_stays_whole():
    with used("dev") as box:
        depths = []
        for number in range(layers.MAX_DEPTH + 2):
            box.files.write("/number", str(number))
            box.snapshot(f"s{number}")
            depths.append(len(layers.chain(Folder.existing("dev").path)))
        assert depths[-1] < max(depths) == layers.MAX_DEPTH
        for number in (0, 7, layers.MAX_DEPTH + 1):
            box.restore(f"s{number}")
            assert box.files.read_text("/number") == str(number)


def test_the_handle_that_booted_it_stops_it_after_anothers_restore():
    with changed_since_its_snapshot("dev"), Sandbox.connect("dev") as other:
        other.restore("before")
        other.restore("before")
    assert states() == {"dev": "stopped"}
