"""Snapshots, forks, pauses and warm starts under QEMU. test_core.py has what both VMMs must do."""

import hashlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path

import pytest

import vsock_rpc
from keelvm import CannotRestore, NoSuchSnapshot, NotRunning, Sandbox, SandboxError
from keelvm.home import snapshots, warm
from qemu_tests.support import alive, describe, memory_held, processes_of, sandbox_folders
from tests.support import KEELVM, eventually, keelvm, noise, seq, sh

COUNT = "i=0; while :; do echo $((i += 1)); sleep 0.3; done"


@pytest.fixture
def box(busybox_image):
    name = f"box-{os.urandom(2).hex()}"
    with Sandbox.start(name, image=busybox_image, warm=True) as box:
        yield box
        box.remove()


def edit(path, **machine):
    record = json.loads(path.read_text())
    record["machine"] |= machine
    path.write_text(json.dumps(record))


def test_five_rounds_of_write_snapshot_and_restore_with_output_open(box):
    job = box.spawn(COUNT)
    lines, numbers, hashes = job.lines(), [], []
    for round_ in range(5):
        data = noise(1 << 20, round_)
        box.files.write(f"/f{round_}", data, sync=False)
        hashes.append(hashlib.md5(data).hexdigest())
        if round_ == 2:
            box.pause()
            box.resume()
        with Sandbox.start(snapshot=box.snapshot()) as copy:
            assert sh(copy, "busybox md5sum /f?").split()[::2] == hashes
        written = job.info().output
        while len(seq(len(numbers))) <= written:  # Into what came after the snapshot.
            numbers.append(int(next(lines)))
    job.kill()
    numbers += map(int, lines)
    assert numbers == list(range(1, len(numbers) + 1))


def test_eight_forks_differ_and_do_not_see_each_others_files(box):
    sh(box, "echo shared > /file")
    before = sandbox_folders()
    with ExitStack() as stack:
        forks = [stack.enter_context(fork) for fork in box.fork(8)]
        assert len({guest.files.read("/dev/urandom", length=16) for guest in [box, *forks]}) == 9
        assert len({guest.info().hostname for guest in [box, *forks]}) == 9
        for fork in forks:
            fork.files.write("/file", fork.name, append=True)
        assert [fork.files.read_text("/file") for fork in forks] == [
            f"shared\n{fork.name}" for fork in forks
        ]
    assert box.files.read("/file") == b"shared\n"
    assert sandbox_folders() == before


RANDOM = """
import os, sys
with open("/dev/shm/drawn", "wb", 0) as file:
    print(flush=True)
    while not os.path.exists("/dev/shm/stop"):
        file.write(os.urandom(8))
    file.write(os.urandom(64))
"""


def test_no_job_of_a_copy_runs_before_it_has_entropy_of_its_own():
    def drawn(guest):
        guest.files.write("/dev/shm/stop", "")
        guest.attach("random").wait()
        data = guest.files.read("/dev/shm/drawn")
        return [data[at : at + 8] for at in range(0, len(data), 8)]

    with Sandbox.start() as box:
        next(box.spawn(["python3", "-c", RANDOM], detach=True, id="random").lines())
        one, other = box.fork(2)
        with one, other:
            values = [set(drawn(guest)) for guest in (box, one, other)]
    # Each pair parts at the fork. If they ran on, each would part at one's own reseed.
    shared = [len(a & b) for a, b in combinations(values, 2)]
    assert 0 < min(shared) <= max(shared) <= min(shared) + 1 < min(map(len, values))


def test_terminals_and_forwards_carry_on_tunnels_are_reset_and_watches_report_a_gap(box):
    box.files.write("/site/f", "served")
    sh(box, ["busybox", "httpd", "-p", "127.0.0.1:80", "-h", "/site"])
    terminal = box.spawn(["sh"], tty=True, stdin=True)
    terminal.stdin.write("kept=yes\n")
    with (
        box.forward(80) as forward,
        box.reverse(("127.0.0.1", forward.port), 81),
        box.files.watch("/site") as watch,
        box.open_tunnel(80) as tunnel,
        vsock_rpc.connect(box.address) as bystander,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(bystander.run, "until [ -e /go ]; do sleep 0.1; done; echo went")
        eventually(lambda: any(job.command.startswith(b"until") for job in box.jobs()))
        with Sandbox.start(snapshot=box.snapshot()) as copy:
            assert copy.run("busybox wget -qO- http://127.0.0.1:81/f").exit_code == 1
        with pytest.raises(ConnectionResetError):
            tunnel.receive()
        assert next(watch).kind == "reconnected"
        assert sh(box, "echo > /go; busybox wget -qO- http://127.0.0.1:81/f") == "served"
        assert waiting.result().stdout == b"went\n"
    terminal.stdin.write("echo kept-$kept; exit\n")
    assert b"kept-yes" in terminal.wait().stdout


@pytest.mark.parametrize("file", ["memory", "state"])
def test_a_failed_snapshot_leaves_the_source_running_and_no_trace(box, monkeypatch, file):
    job = box.spawn(["cat"], stdin=True)
    before = Sandbox.list_snapshots()
    real = snapshots.draft

    @contextmanager
    def obstructed():
        with real() as draft:
            (draft / file).symlink_to("/dev/full")
            yield draft

    monkeypatch.setattr(snapshots, "draft", obstructed)
    # A newer QEMU first truncates the file, which a device refuses.
    with pytest.raises(SandboxError, match=r"(?s)could not be saved.*(No space|truncate|memory)"):
        box.snapshot("never")
    monkeypatch.undo()
    assert Sandbox.list_snapshots() == before
    job.stdin.write("alive")
    job.stdin.close()
    assert job.wait().stdout == b"alive"
    box.snapshot(f"after-{file}")
    with pytest.raises(SandboxError, match="already"):
        box.snapshot(f"after-{file}")


def test_a_fork_that_fails_in_part_leaves_no_copy(box, monkeypatch):
    real, made = snapshots.link_memory, []

    def fail_the_second(*args, **options):
        made.append(real(*args, **options))
        if len(made) == 2:
            raise SandboxError("no room")

    before = sandbox_folders()
    monkeypatch.setattr(snapshots, "link_memory", fail_the_second)
    with pytest.raises(SandboxError, match="no room"):
        box.fork(3)
    assert sandbox_folders() == before


def test_an_interrupted_or_refused_resume_loses_no_memory(box):
    sh(box, "echo kept > /run/f")
    box.pause()
    with pytest.raises(SandboxError, match="no harness"):
        Sandbox.start(box.name, harness_env={"none": {"A": "b"}})
    starved = subprocess.run(
        ["prlimit", "--nofile=20", KEELVM, "resume", box.name], capture_output=True, timeout=60
    )
    assert (b"open files" in starved.stderr, describe(box.name).state) == (True, "paused")
    with subprocess.Popen([KEELVM, "resume", box.name]) as resuming:
        os.kill(vmm := eventually(lambda: describe(box.name).vmm_pid), signal.SIGSTOP)
        resuming.send_signal(signal.SIGINT)
        assert resuming.wait(60) == 130
    os.kill(vmm, signal.SIGCONT)
    assert describe(box.name).vmm_pid == vmm
    box.resume()
    assert box.files.read("/run/f") == b"kept\n"


def test_memory_that_cannot_be_restored_offers_cold_and_loses_nothing(box):
    sh(box, "echo unsynced > /file; echo x > /run/in-memory")
    assert keelvm("snapshot", "create", box.name, "old").returncode == 0
    record = snapshots.existing("old") / "snapshot.json"
    original = record.read_text()
    before = sandbox_folders()
    for change, reason in [
        ({"version": "6.1.0"}, "saved by qemu 6.1.0"),
        ({"vmm": "firecracker", "version": "0.1.0", "accel": "kvm"}, "firecracker 0.1.0 with kvm"),
        ({"cpus": 2}, "load of migration failed"),  # Only QEMU itself can tell.
    ]:
        edit(record, **change)
        with pytest.raises(CannotRestore, match=f"(?s)({reason}).*--cold"):
            Sandbox.start("new", snapshot="old")
        record.write_text(original)
    with pytest.raises(CannotRestore, match="other memory"):
        Sandbox.start("new", snapshot="old", memory="2G")
    assert sandbox_folders() == before

    assert keelvm("pause", box.name).returncode == 0
    with pytest.raises(NotRunning, match="paused"):
        Sandbox.connect(box.name)
    edit(Path(describe(box.name).folder, "paused/snapshot.json"), version="6.1.0")
    refused = keelvm("resume", box.name)
    assert (refused.returncode, b"--cold" in refused.stderr) == (1, True)
    assert describe(box.name).state == "paused"

    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(box.resume, cold=True)
        assert keelvm("start", "new", "--from", "old", "--cold", "--memory", "256M").returncode == 0
        resumed.result()
    assert keelvm("snapshot", "rm", "old").returncode == 0
    with Sandbox.connect("new") as new:
        for guest in (box, new):
            assert guest.run("cat /file /run/in-memory").stdout == b"unsynced\n"
        new.remove()
    with pytest.raises(NoSuchSnapshot):
        Sandbox.start(snapshot="old")


def test_stopping_a_paused_sandbox_shuts_it_down_in_order(box):
    job = box.spawn("trap 'exit' TERM; echo up; sleep 999 & wait", detach=True)
    next(job.lines())
    pids = processes_of(box.name)
    box.pause()
    assert not alive(pids[1])
    box.stop()
    assert describe(box.name).state == "stopped"
    assert b"keelvm: stopped" in keelvm("console", box.name).stdout


def test_a_paused_throwaway_sandbox_is_not_swept(busybox_image):
    with Sandbox.start(image=busybox_image, warm=True) as box:
        sh(box, "echo kept > /run/f")
        box.pause()
        assert box.name.encode() in keelvm("ls").stdout
        box.resume()
        assert box.files.read("/run/f") == b"kept\n"
    assert box.name not in sandbox_folders()


@pytest.mark.slow
def test_a_warm_guest_is_unconfigured_sparse_bounded_and_made_again_if_damaged(
    busybox_image, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("KEELVM_HOME", str(tmp_path))
    caplog.set_level("INFO", "keelvm")
    options = {"image": busybox_image, "memory": "2G", "warm": True}
    with Sandbox.start("secret-name", **options) as box:
        box.files.write("/file", "secret-content")
        assert memory_held(box.name) < 1 << 30  # Half of what it has.
        box.remove()
    with Sandbox.start(**options) as box:
        assert not box.files.exists("/file")
        assert "secret-name" not in box.files.read_text("/etc/hosts")
    assert caplog.text.count("booting a guest to keep warm") == 1
    [entry] = warm.every()
    assert snapshots.space_used(entry) < 1 << 30
    with open(entry / "state", "r+b") as state:
        state.write(b"damage")
    (older := entry.with_name("older")).mkdir()
    (older / "memory").write_bytes(b"x" * (1 << 20))
    monkeypatch.setattr(warm, "MAX_TOTAL", 1 << 20)
    with Sandbox.start(**options) as box:
        box.ping()
    assert caplog.text.count("booting a guest to keep warm") == 2
    assert warm.every() == [entry]
