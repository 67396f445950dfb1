"""A handle belongs to one sandbox, and not to its name."""

import pytest

from keelvm import NoSuchSandbox, NotRunning, Sandbox
from keelvm.home.folders import Folder
from tests.lifecycle.support import BOTH, contents, start, states, used
from vsock_rpc import GuestLost

CALLS = {
    "ping": lambda box, path: box.ping(),
    "write": lambda box, path: box.files.write("/disk", "overwritten"),
    "snapshot": lambda box, path: box.snapshot(),
    "fork": lambda box, path: box.fork(),
    "pause": lambda box, path: box.pause(),
    "resume": lambda box, path: box.resume(cold=True),
    "extend": lambda box, path: box.extend(0),
    "allow": lambda box, path: box.allow("example.com"),
    "egress_log": lambda box, path: box.egress_log(),
    "export": lambda box, path: box.export(path / "root.tar"),
    "stop": lambda box, path: box.stop(),
    "force": lambda box, path: box.stop(force=True),
    "remove": lambda box, path: box.remove(),
}


@pytest.mark.parametrize("state", ["running", "paused", "stopped"])
def test_an_old_handle_does_not_reach_the_next_sandbox_of_its_name(state, tmp_path):
    with used("slot") as old:
        Sandbox.connect("slot").remove()
        new = used("slot", lifetime=1000)
        {"running": new.ping, "paused": new.pause, "stopped": new.stop}[state]()
        new.close()
        before = [(info.state, info.allow, info.ends_at) for info in Sandbox.list()]
        for name, call in CALLS.items():
            with pytest.raises(NoSuchSandbox, match="removed, and its name is now another's"):
                print(name, call(old, tmp_path))
    assert [(info.state, info.allow, info.ends_at) for info in Sandbox.list()] == before
    with Sandbox.start("slot", exist_ok=True) as new:
        assert contents(new) == ({"disk"} if state == "stopped" else BOTH)


def test_a_removed_sandbox_raises_what_programs_already_catch():
    box = used("dev")
    Sandbox.connect("dev").remove()
    with pytest.raises(GuestLost):
        box.ping()
    with pytest.raises(NotRunning):
        box.snapshot()
    box.stop()
    box.remove()
    assert states() == {}


def test_an_identity_survives_stops_and_is_given_to_a_released_record():
    used("dev").stop()
    (Folder.named("dev").path / "id").unlink()
    with Sandbox.connect("dev", stopped_ok=True) as handle:
        for _ in range(2):
            with Sandbox.start("dev"):
                assert contents(handle) == {"disk"}
        Sandbox.connect("dev", stopped_ok=True).remove()
        with start("dev"), pytest.raises(NoSuchSandbox):
            handle.ping()
