"""`on_idle`, on the fake driver, whose guest is idle once if it has the file /run/idle."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from keelvm import NotRunning, Sandbox
from tests.lifecycle.support import BOTH, contents, states, used
from tests.support import eventually
from vsock_rpc import GuestLost

OPTIONS = {"idle_timeout": 0.05, "on_idle": "pause"}


def go_idle(box, state="paused"):
    box.files.write("/run/idle", "yes")
    box.extend(idle_timeout=0.05)  # The supervisor asks the guest again.
    eventually(lambda: states() == {box.name: state})


@pytest.mark.parametrize("name", ["dev", None])
def test_calls_wake_it_once(host, name):
    with used(name, **OPTIONS) as box:
        go_idle(box)
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(contents, [box] * 4)) == [BOTH] * 4
        assert host.steps.count("vmm.spawn") == 2
    assert states() == ({"dev": "stopped"} if name else {})


def test_a_new_handle_and_a_start_wake_it_and_a_snapshot_does_not():
    with used("dev", **OPTIONS) as box:
        go_idle(box)
        with Sandbox.connect("dev") as other:
            assert states() == {"dev": "paused"}
            assert contents(other) == BOTH
        go_idle(box)
        box.snapshot()
        assert states() == {"dev": "paused"}
        Sandbox.start("dev").close()
        assert states() == {"dev": "running"}


@pytest.mark.parametrize("was_idle", [False, True])
def test_a_pause_that_was_asked_for_is_not_undone(was_idle):
    with used("dev", **OPTIONS) as box:
        if was_idle:
            go_idle(box)
        box.pause()
        with pytest.raises(NotRunning, match="resume it first"):
            Sandbox.connect("dev")
        with pytest.raises(GuestLost):
            contents(box)


def test_by_default_it_stops():
    with used("dev", idle_timeout=0.05) as box:
        go_idle(box, "stopped")


def test_a_wake_keeps_the_time_left_the_picked_port_and_who_booted_it():
    with used("dev", lifetime=500, ports=["80"], **OPTIONS) as box:
        box.extend(5000)
        [before] = Sandbox.list()
        go_idle(box)
        with Sandbox.connect("dev") as other:
            assert contents(other) == BOTH
        [after] = Sandbox.list()
        assert (after.ends_at, after.ports) == (
            pytest.approx(before.ends_at, abs=300),
            before.ports,
        )
    assert states() == {"dev": "stopped"}
    with Sandbox.start("dev") as box:
        go_idle(box)
    assert states() == {"dev": "stopped"}
