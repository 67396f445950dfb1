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


def test_a_new_handle_a_start_and_a_snapshot_wake_it():
    with used("dev", **OPTIONS) as box:
        go_idle(box)
        with Sandbox.connect("dev") as other:
            assert states() == {"dev": "paused"}
            assert contents(other) == BOTH
        for wake in (lambda: Sandbox.start("dev").close(), box.snapshot):
            go_idle(box)
            wake()
            assert states() == {"dev": "running"}


def test_a_pause_that_was_asked_for_is_not_undone():
    with used("dev", **OPTIONS) as box:
        box.pause()
        with pytest.raises(NotRunning, match="resume it first"):
            Sandbox.connect("dev")
        with pytest.raises(GuestLost):
            contents(box)


def test_by_default_it_stops():
    with used("dev", idle_timeout=0.05) as box:
        go_idle(box, "stopped")
