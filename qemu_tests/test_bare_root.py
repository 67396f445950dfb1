"""Every service on an image of one static busybox, where a late import would have to fail."""

import pytest

import vsock_rpc
from keelvm import Sandbox
from tests.support import keelvm, sh


@pytest.fixture(scope="module")
def box(busybox_image):
    with Sandbox.start(image=busybox_image, memory="192M") as box:
        yield box
        assert b"internal error" not in keelvm("console", box.name).stdout


def test_jobs(box):
    assert sh(box, "echo $HOME $USER $0") == "/ root /bin/sh\n"
    assert sh(box, ["cat"], input="é", user=1000) == "é"
    assert sh(box, "echo hi", tty=True) == "hi\r\n"
    assert box.run("sleep 9 & sleep 9", timeout=0.5, max_pids=9).outcome == "timed_out"
    assert [job.outcome.kind for job in box.jobs()][-1] == "timed_out"
    with pytest.raises(vsock_rpc.UnknownUser, match="é"):
        box.run("true", user="é")
    with pytest.raises(FileNotFoundError):
        box.run([b"\xff"])


def test_files(box, tmp_path):
    (tmp_path / "up").mkdir()
    (tmp_path / "up/f").write_text("content")
    files = box.files
    files.mkdir("/w")
    with files.watch("/w") as watch:
        files.upload(tmp_path / "up", "/w/a", exclude=["*.o"])
        assert next(watch).path == "/w/a"
    files.copy("/w/a", "/w/b")
    files.rename("/w/b", "/run/b")
    files.chown("/run/b/f", "7:7")
    files.write("/run/b/f", "!", append=True)
    assert [entry.uid for entry in files.glob("/run/**/[e-g]")] == [7]
    files.download("/run/b", tmp_path / "down", exclude=["x"])
    assert (tmp_path / "down/f").read_text() == "content!"
    files.remove("/w", recursive=True)
    assert "w" not in [entry.name for entry in files.list("/")]


def test_tunnels_and_configuration(box):
    box.configure(hostname="bare", hosts={"a.test": "::1"}, env={"A": "b"})
    assert box.info().hostname == "bare"
    box.files.write("/site/f", "served")
    sh(box, ["busybox", "httpd", "-p", "127.0.0.1:80", "-h", "/site"])
    with box.forward(80) as forward, box.reverse(("127.0.0.1", forward.port), 81):
        assert sh(box, "busybox wget -qO- http://127.0.0.1:81/f") == "served"


def test_pid_1_maps_nothing_from_the_root_and_survives_its_loss(box):
    mapped = {
        line.split()[5] for line in box.files.read_text("/proc/1/maps").splitlines() if "/" in line
    }
    assert all(path.startswith("/keelvm/") for path in mapped)
    assert not box.files.exists("/keelvm")
    box.files.remove("/bin", recursive=True)
    with pytest.raises(FileNotFoundError):
        box.run("true")
    assert box.info().pid == 1
