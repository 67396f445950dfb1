"""What a failure or another process can take from a sandbox, and what its user is told."""

import asyncio
import errno
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from keelvm import (
    AsyncSandbox,
    BootError,
    CannotRestore,
    NoSuchSnapshot,
    NotRunning,
    Sandbox,
    SandboxError,
)
from keelvm.home import folders, snapshots, warm
from keelvm.home.folders import Folder
from tests.lifecycle.support import BOTH, SMALL, contents, leftovers, settle, start, states, used


def always_fail(host, step):
    def on_step(name, pid):
        if name == step:
            raise OSError(errno.ENOSPC, "")

    host.on_step = on_step


@pytest.mark.parametrize("step", ["vmm.thaw", "guest.configure"])
def test_a_resume_that_fails_late_is_still_paused(host, step):
    with used("dev") as box:
        box.pause()
        always_fail(host, step)
        with pytest.raises(CannotRestore, match="Nothing is lost"):
            box.resume()
        assert states() == {"dev": "paused"}
        always_fail(host, None)
        box.resume()
        assert contents(box) == BOTH


def test_a_resume_that_is_killed_after_the_guest_has_run_says_what_was_lost(host):
    def kill(name, pid):
        if name == "guest.configure":
            os.kill(pid, signal.SIGKILL)

    with used("dev") as box:
        box.pause()
        host.on_step = kill
        with pytest.raises(BootError, match="memory and its running jobs are lost"):
            box.resume()
    always_fail(host, None)
    with Sandbox.start("dev") as box:
        assert contents(box) == {"disk"}


def test_a_vmm_that_will_not_go_on_after_a_save_is_ended_and_says_so(host):
    with used("dev") as box:
        always_fail(host, "vmm.thaw")
        with pytest.raises(SandboxError, match="memory and its running jobs are lost"):
            box.snapshot()
    assert (settle(), Sandbox.list_snapshots()) == ({"dev": "stopped"}, [])


@pytest.mark.parametrize("step", ["guest.configure", "guest.egress"])
def test_a_guest_that_cannot_write_its_etc_starts_and_forks(host, step):
    host.fail(step)
    with used("dev", allow=["example.com"]) as box:
        host.fail(step, skip=step == "guest.configure")  # The source's own sets only the clock.
        with box.fork()[0] as copy:
            assert copy.files.read("/run/configured") == b"yes"


def test_removing_a_sandbox_during_its_warm_start_fails_the_start_and_keeps_the_warm_guest(host):
    start(warm=True).stop()
    [entry] = warm.every()
    memory = (entry / "memory").read_text()
    with ThreadPoolExecutor() as pool:
        with host.holding("vmm.start") as reached:
            starting = pool.submit(start, "dev", warm=True)
            assert reached.wait(60)
            Sandbox.connect("dev", stopped_ok=True).remove()
        with pytest.raises(BootError, match="killed"):
            starting.result()
    assert (states(), leftovers(host.home)) == ({}, set())
    assert (entry / "memory").read_text() == memory


async def test_a_cancelled_stop_of_a_paused_sandbox_still_ends_in_a_stop(host):
    with used("dev", lifetime=1000, allow=["example.com"]) as box:
        box.pause()
    async with AsyncSandbox.connect("dev", stopped_ok=True) as box:
        with host.holding("guest.configure") as reached:
            async with anyio.create_task_group() as group:
                group.start_soon(box.stop)
                assert await anyio.to_thread.run_sync(reached.wait, 60)
                group.cancel_scope.cancel()
    assert (settle(), host.steps[-1]) == ({"dev": "stopped"}, "guest.shutdown")


@pytest.mark.parametrize("cold", [False, True])
@pytest.mark.parametrize("name", ["vda.ext4", "image.sqfs"])
def test_a_snapshot_with_a_truncated_disk_is_refused_by_name(name, cold):
    with used() as box:
        disk = snapshots.existing(box.snapshot("saved")) / name
    cut = disk.read_bytes()[:2] if name == "image.sqfs" else b"x" * 4096
    disk.unlink()
    disk.write_bytes(cut)
    with pytest.raises(BootError, match=f"snapshot 'saved' is damaged: .*/{name} is .* truncated"):
        start("dev", snapshot="saved", cold=cold)
    assert states() == {}


def test_a_snapshot_that_is_replaced_while_it_is_copied_gives_no_mixture(monkeypatch):
    with used() as box:
        box.snapshot("saved")
        newer = snapshots.existing(box.snapshot())
    link_memory = snapshots.link_memory

    def replace_then_link(path, *args, **options):
        shutil.rmtree(path)
        newer.rename(path)
        link_memory(path, *args, **options)

    monkeypatch.setattr(snapshots, "link_memory", replace_then_link)
    with pytest.raises(NoSuchSnapshot, match="removed while it was copied"):
        start(snapshot="saved")
    assert states() == {}


@pytest.mark.parametrize("rounds", [10, pytest.param(200, marks=pytest.mark.huge)])
def test_a_fork_whose_second_copy_fails_leaves_nothing(host, monkeypatch, rounds):
    link_memory, made = snapshots.link_memory, []

    def fail_the_second(*args, **options):
        made.append(link_memory(*args, **options))
        if len(made) == 2:
            raise SandboxError("no room")

    monkeypatch.setattr(snapshots, "link_memory", fail_the_second)
    with used("dev") as box:
        for _ in range(rounds):
            made.clear()
            with pytest.raises(SandboxError, match="no room"):
                box.fork(3)
            assert os.listdir(host.home / "snapshots") == []
            assert {path.name for path in host.home.glob("sandboxes/*")} == {
                "dev",
                ".lock",
                ".marks",
            }


def test_a_failed_start_is_removed_though_a_child_process_has_a_copy_of_its_lock(host, monkeypatch):
    """Between its fork and its exec, any thread's child has all of our descriptors."""
    copies = []

    def copy_descriptors_and_fail(source, saved, folder, copy):
        for fd in os.listdir("/proc/self/fd"):
            if not copies and os.path.realpath(f"/proc/self/fd/{fd}") == str(folder.path / "lock"):
                copies.append(os.dup(int(fd)))
        raise SandboxError("no room")

    with used("dev") as box:
        monkeypatch.setattr(snapshots, "link_memory", copy_descriptors_and_fail)
        with pytest.raises(SandboxError, match="no room"):
            box.fork()
        assert [path.name for path in host.home.glob("sandboxes/[!.]*")] == ["dev"]
    [copy] = copies
    os.close(copy)


def test_a_throwaway_whose_warm_start_was_retried_survives_a_pause(host):
    start(warm=True).stop()
    host.fail("vmm.start")
    with used(warm=True) as box:
        box.pause()
        with Sandbox.connect(box.name, stopped_ok=True) as other, pytest.raises(NotRunning):
            other.export(host.home / "root.tar")
        assert states() == {box.name: "paused"}
        box.resume()
        assert contents(box) == BOTH


def test_a_failed_resume_keeps_the_old_options(host):
    with used("dev", allow=["old.test"]) as box:
        box.pause()
    host.fail("vmm.thaw")
    with pytest.raises(CannotRestore):
        start("dev", allow=["new.test"], lifetime=5)
    assert [(info.allow, info.lifetime) for info in Sandbox.list()] == [(["old.test"], None)]


def test_a_join_between_a_new_folder_and_its_identity_does_not_fail_the_start(monkeypatch):
    mkdir = Path.mkdir

    def mkdir_then_join(path, *args, **options):
        mkdir(path, *args, **options)
        if path.name == "dev" and not args and not options:
            Folder.existing("dev")

    monkeypatch.setattr(Path, "mkdir", mkdir_then_join)
    with start("dev"):
        assert states() == {"dev": "running"}


@pytest.mark.parametrize("spare_the_caller", [False, True])
def test_cancelling_all_of_asyncios_tasks_leaves_no_lock_and_no_hang(monkeypatch, spare_the_caller):
    lock, entered, cancelled = Folder.lock, threading.Event(), threading.Event()

    def slow_lock(folder):
        entered.set()
        cancelled.wait(60)
        return lock(folder)

    async def start_dev():
        await (await AsyncSandbox.start("dev", **SMALL)).remove()

    async def main():
        starting = asyncio.create_task(start_dev())
        await asyncio.to_thread(entered.wait, 60)
        for task in asyncio.all_tasks() - {asyncio.current_task(), spare_the_caller and starting}:
            task.cancel()
        await asyncio.sleep(0.05)
        cancelled.set()
        await asyncio.wait([starting])
        assert starting.cancelled() != spare_the_caller

    monkeypatch.setattr(Folder, "lock", slow_lock)
    asyncio.run(main())
    assert folders.every() == []
