"""`update`, labels and the history's events, on the fake driver, here and through a server."""

import os
import signal
import socket
from functools import partial

import pytest

from keelvm import Sandbox, SandboxError, history
from keelvm.home.folders import Folder
from keelvm.sandbox import handle_of
from tests import remote
from tests.lifecycle.support import BOTH, contents, start, states, used
from tests.support import eventually, keelvm
from vsock_rpc import JobInfo, Outcome
from vsock_rpc.internal import run_blocking


@pytest.fixture(params=["local", "remote"])
def anywhere(request, monkeypatch):
    if request.param == "local":
        yield
        return
    with remote.serving() as server, monkeypatch.context() as patch:
        patch.setenv("KEELVM_HOST", server.url)
        yield


def info():
    return next(one for one in Sandbox.list() if one.name == "a")


def test_what_cannot_change_at_once_waits_for_a_boot(anywhere):
    box = used("a", labels={"task": "1", "old": ""})
    changes = {"memory": "2G", "lifetime": "1h", "labels": {"who": "👩\u200d💻\u00a0"}}
    assert box.update(unlabel=["old"], **changes) == ["memory"]
    assert (info().memory, info().pending, bool(info().ends_at)) == (
        1 << 30,
        {"memory": 2 << 30},
        True,
    )
    box.snapshot("saved")
    box.restore("saved")
    box.pause()
    assert box.update(cpus=2, lifetime=0) == ["cpus"]
    box.resume()
    assert (contents(box), info().cpus, info().ends_at) == (BOTH, 1, None)
    box.stop()
    with Sandbox.start("a", cpus=3, labels={"note": "good"}), start(snapshot="saved") as copy:
        assert (info().memory, info().cpus, info().pending) == (2 << 30, 3, {})
        assert info().labels == {"task": "1", "who": "👩\u200d💻\u00a0", "note": "good"}
        [other] = [one for one in Sandbox.list() if one.name == copy.name]
        assert (other.memory, other.pending, other.parent) == (1 << 30, {}, "saved")
    assert [record.text for record in box.history()] == [
        *("booted", "saved as the snapshot saved", "restored to the snapshot saved"),
        *("paused", "resumed", "stopped", "booted", "stopped"),
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"image": "default"}, "make a new one"),
        ({"cold": True}, "for one start"),
        ({"disk_size": "256M"}, "cannot shrink"),
        ({"labels": {"a": "b\nc"}}, "one line"),
        ({"user": "a b"}, "text such as"),
    ],
)
def test_what_cannot_change_is_refused(options, reason):
    with start("a", disk_size="1G") as box:
        before = info()
        with pytest.raises(SandboxError, match=reason):
            box.update(cpus=2, **options)
        assert info() == before


def test_a_client_gains_nothing_by_an_update():
    with remote.serving() as server, start("a", host=server.url) as box:
        for options in ({"ports": ["0:80"]}, {"net": "nat"}, {"allow": ["*"]}):
            with pytest.raises(SandboxError, match=r"not (allowed|cover|offer)"):
                box.update(**options)


def test_ports_change_at_once_or_not_at_all():
    with start("a", ports=["0:80"]) as box, socket.create_server(("127.0.0.1", 0)) as taken:
        [first] = info().ports
        with pytest.raises(SandboxError, match="in use"):
            box.update(ports=["0:80", f"{taken.getsockname()[1]}:81"])
        assert info().ports == [first]
        box.update(ports=["0:81"])
        assert [port.rpartition(":")[2] for port in info().ports] == ["81"]
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(first.split(":")[1])))


@pytest.mark.parametrize("state", ["paused", "stopped"])
def test_a_snapshot_or_an_export_leaves_a_sandbox_as_it_is(anywhere, state, tmp_path):
    box = used("a")
    box.pause() if state == "paused" else box.stop()
    for number in range(17):  # Past the most layers that a disk may have.
        box.snapshot(f"s{number}", labels={"number": str(number)})
    box.export(tmp_path / "root.tar")
    box.close()
    assert states() == {"a": state}
    listed = keelvm("snapshot", "ls", "-l", "number=3").stdout.splitlines()
    assert [line.split()[0] for line in listed] == [b"NAME", b"s3"]
    kept = BOTH if state == "paused" else {"disk"}
    for options in ({"snapshot": "s0"}, {"snapshot": "s16"}, {"name": "a"}):
        with Sandbox.start(**options) as one:
            assert contents(one) == kept


def test_a_guest_cannot_rewrite_a_job_and_a_torn_line_costs_only_itself(tmp_path):
    def job(id, command, code=None):
        outcome = None if code is None else Outcome("exited", code, 0.1)
        return JobInfo(id, 1, command, "root", float(id), outcome=outcome)

    history.add_jobs(folder := Folder(tmp_path), [job("1", b"rm -r /"), job("2", b"a\xff")], [])
    with folder.history_log.open("ab") as log:
        log.write(b'{"time": 1\n')
    history.add_jobs(folder, [job("1", b"ls", 1), job("1", b"ls", 0)], [])
    assert [(r.text, r.outcome, r.code) for r in history.read(folder)] == [
        ("rm -r /", "exited", 1),
        ("a\ufffd", "interrupted", None),
    ]


def test_a_paused_sandbox_whose_visitor_has_gone_pauses_again():
    with used("a") as box:
        box.pause()
        handle = handle_of(box)
        run_blocking(partial(handle.begin_visit, "gone"))
        assert states() == {"a": "starting"}
        os.kill(handle.folder.supervisor_pid(), signal.SIGTERM)  # As at the end of its term.
        eventually(lambda: states() == {"a": "paused"})
        box.resume()
        assert contents(box) == BOTH
