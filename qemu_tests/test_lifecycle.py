"""Booting, stopping and losing VMs. Each test here has VMs of its own."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

import vsock_rpc
from keelvm import AlreadyRunning, AsyncSandbox, NotRunning, Sandbox
from keelvm.sandbox import handle_of
from qemu_tests.support import alive, describe, make_harness, processes_of, sandbox_folders
from tests.support import KEELVM, Cutter, eventually, keelvm, sh


def test_run_prints_the_guests_output_and_exits_with_its_code():
    before = sandbox_folders()
    done = keelvm(
        "run", "--cpus", "2", "--memory", "256M", "--", "sh", "-c", "uname -s; nproc; exit 5"
    )
    assert (done.returncode, done.stdout) == (5, b"Linux\n2\n")
    assert sandbox_folders() == before


def test_the_disk_is_left_clean_and_keeps_files_across_stop_and_kill(tmp_path):
    one = make_harness(tmp_path, "app", "/opt/app", {"version": "1"})
    with Sandbox.start("kept", harnesses=[one], memory="512M") as box:
        script = "trap 'echo bye >> log; exit' TERM; exec 3> held; echo up; sleep 300 & wait"
        assert next(box.spawn(script, detach=True).lines()) == "up"
        box.spawn("trap '' TERM; exec 3> stubborn; sleep 300", detach=True)
        sh(box, "echo unsynced > plain")
    with pytest.raises(NotRunning):
        Sandbox.connect("kept")
    assert b"keelvm: stopped" in keelvm("console", "kept").stdout
    vda = Path(describe("kept").folder, "vda.ext4")
    header = subprocess.run(["/sbin/dumpe2fs", "-h", vda], capture_output=True, check=True)
    assert b"has_journal" in header.stdout
    assert b"needs_recovery" not in header.stdout
    assert subprocess.run(["/sbin/e2fsck", "-fn", vda], capture_output=True).returncode == 0
    assert vda.stat().st_blocks * 512 < 50 << 20

    (tmp_path / "next").mkdir()
    two = make_harness(tmp_path / "next", "app", "/opt/app", {"version": "2"})
    box = Sandbox.start("kept", harnesses=[two])
    assert sh(box, "cat log plain /opt/app/version") == "bye\nunsynced\n2"
    assert describe("kept").memory == 512 << 20
    box.files.write("deep/er/synced", "safe")
    box.stop(force=True)

    two.unlink()
    with Sandbox.start("kept") as box:
        assert sh(box, "cat deep/er/synced /opt/app/version") == "safe2"
        box.remove()
    assert describe("kept") is None


def test_racing_starts_boot_one_vm_and_only_its_starter_stops_it(busybox_image):
    def start(_):
        return Sandbox.start("raced", exist_ok=True, image=busybox_image, warm=True)

    with ThreadPoolExecutor(4) as pool:
        boxes = list(pool.map(start, range(4)))
    assert len({box.info().boot for box in boxes}) == 1
    with pytest.raises(AlreadyRunning):
        Sandbox.start("raced")
    *joiners, starter = sorted(boxes, key=lambda box: bool(handle_of(box).run))
    for box in joiners:
        with box:
            box.ping()
    with starter:
        assert describe("raced").state == "running"
    assert describe("raced").state == "stopped"


def test_a_retry_that_meets_another_boot_does_not_run_again(busybox_image, sockets):
    box = Sandbox.start("rebooted", image=busybox_image, warm=True)
    with (
        Cutter(box.address, sockets / "s") as cutter,
        vsock_rpc.connect(cutter.address, patience=100) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.run(["true"])  # Leaves a connection that has had its greeting.
        cutter.deaf = True
        attempt = pool.submit(client.run, "echo ran >> /count")
        eventually(lambda: box.files.exists("/count"))
        box.stop()
        with Sandbox.start("rebooted") as box:
            cutter.deaf = False
            cutter.cut_all()
            with pytest.raises(vsock_rpc.GuestRebooted):
                attempt.result()
            assert box.files.read("/count") == b"ran\n"
            assert sh(client, ["echo", "new calls work"]) == "new calls work\n"


def test_a_stopped_or_killed_vmm_is_a_typed_error(busybox_image):
    with Sandbox.start(image=busybox_image, warm=True) as box, ThreadPoolExecutor() as pool:
        supervisor, vmm = processes_of(box.name)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            with vsock_rpc.connect(box.address, patience=3) as guest:
                waiting = pool.submit(guest.spawn(["sleep", "600"], detach=True).wait)
                os.kill(vmm, number)
                with pytest.raises(vsock_rpc.GuestLost):
                    waiting.result(60)
                if number == signal.SIGSTOP:
                    os.kill(vmm, signal.SIGCONT)
                    guest.ping()
        eventually(lambda: not alive(supervisor))


def test_an_unnamed_sandbox_dies_with_its_owner_and_is_swept(busybox_image):
    script = "import keelvm, sys; box = keelvm.Sandbox.start(image=sys.argv[1], warm=True)"
    script += "; input(box.name + '\\n')"
    command = [sys.executable, "-c", script, busybox_image]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        name = owner.stdout.readline().decode().strip()
        pids = processes_of(name)
        owner.kill()
    eventually(lambda: not any(map(alive, pids)))
    assert name in sandbox_folders()
    assert name not in [box["name"] for box in json.loads(keelvm("ls", "--json").stdout)]
    assert name not in sandbox_folders()


@pytest.mark.parametrize("args", [["run", "--no-warm", "true"], ["start", "cut", "--memory=333M"]])
def test_ctrl_c_during_a_boot_leaves_nothing(args):
    """No other test has that size, so the second boot is that of a guest to keep warm."""
    before = sandbox_folders()

    def booting():
        return [info.name for info in Sandbox.list() if info.vmm_pid and info.name not in before]

    with subprocess.Popen([KEELVM, *args]) as process:
        [name] = eventually(booting)
        pids = processes_of(name)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert sandbox_folders() == before
    eventually(lambda: not any(map(alive, pids)))


async def test_an_exception_under_trio_leaves_nothing(busybox_image):
    before = sandbox_folders()
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with AsyncSandbox.start(image=busybox_image, warm=True) as box:
            assert (await box.run(["echo", "hi"])).stdout == b"hi\n"
            pids = await trio.to_thread.run_sync(processes_of, box.name)
            raise ZeroDivisionError
    assert sandbox_folders() == before
    eventually(lambda: not any(map(alive, pids)))
