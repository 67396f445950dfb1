"""The caller's event loop is never blocked, and a start does not look at other sandboxes."""

import fcntl
import shutil
import threading
from contextlib import contextmanager, suppress

import anyio
import pytest

from keelvm import AsyncPool, AsyncSandbox, Sandbox, SandboxError
from keelvm.home.folders import Folder
from keelvm_build import store
from keelvm_build.host import locks
from tests.fakes import steps
from tests.lifecycle.support import SMALL, leftovers, start, states
from tests.support import eventually

BLOCKING = {"os.listdir", "os.scandir", "os.remove", "os.rmdir", "os.fsync", "subprocess.Popen"}


@contextmanager
def audited(listener):
    steps.Audit.listener = listener
    try:
        yield
    finally:
        steps.Audit.listener = None


async def whole_lifecycle(host, scratch):
    box = await AsyncSandbox.start("dev", **SMALL | {"warm": True})
    await box.allow("a.example.com")
    await box.extend(0)
    async with AsyncSandbox.start(snapshot=await box.snapshot("saved")):
        await AsyncSandbox.list()
    await AsyncSandbox.list_snapshots()
    await box.restore("saved")
    async with AsyncPool(1, snapshot="saved") as pool, pool.take(labels={"a": "b"}):
        pass
    await AsyncSandbox.remove_snapshot("saved")
    for copy in await box.fork(2):
        await copy.stop()
    await box.pause()
    await box.allow("b.example.com")
    await box.resume()
    await box.egress_log()
    await box.export(scratch / "root.tar")
    for force in (False, True):
        await box.pause()
        await box.stop(force=force)
        box = await AsyncSandbox.start("dev")
    await box.aclose()
    await (await AsyncSandbox.connect("dev")).remove()
    host.fail("vmm.start")
    with suppress(SandboxError):
        await AsyncSandbox.start("failed", **SMALL)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_no_lock_wait_scan_or_deletion_is_on_the_loop(host, tmp_path, backend):
    on_loop, elsewhere = [], set()

    def listener(event, args):
        waits = event == "fcntl.flock" and not args[1] & (fcntl.LOCK_NB | fcntl.LOCK_UN)
        if waits or event in BLOCKING:
            is_ours = any(str(place) in str(args[0]) for place in (host.home, tmp_path))
            if threading.current_thread() is not threading.main_thread():
                elsewhere.add(event)
            elif is_ours or event not in ("os.listdir", "os.scandir"):  # Imports scan too.
                on_loop.append((event, args))

    with audited(listener):
        anyio.run(whole_lifecycle, host, tmp_path, backend=backend)
    assert on_loop == []
    # Whether pathlib uses listdir or scandir depends on the version of Python.
    assert elsewhere | {"os.listdir"} == {*BLOCKING, "fcntl.flock"}


async def test_a_start_that_waits_for_a_prune_can_be_cancelled():
    with locks.locked(store.users_lock()), anyio.move_on_after(0.2) as waiting:
        await AsyncSandbox.start("dev", **SMALL)
    assert (waiting.cancelled_caught, states()) == (True, {})


def test_a_start_does_not_wait_for_a_dead_throwaways_disk_to_be_deleted(host, monkeypatch):
    Folder.named(None).lock().release()
    rmtree, started = shutil.rmtree, threading.Event()

    def slow_rmtree(path, **options):
        assert ".trash-" not in str(path) or started.wait(60)
        rmtree(path, **options)

    monkeypatch.setattr(shutil, "rmtree", slow_rmtree)
    with start("dev"):
        assert len(list(host.home.glob("sandboxes/.trash-*"))) == 1
        started.set()
    eventually(lambda: not list(host.home.glob("sandboxes/.trash-*")))
    assert leftovers(host.home) == set()


def test_a_start_and_a_join_touch_no_other_stored_sandbox(host):
    start("stored").stop()
    start().stop()
    touched = []

    def listener(event, args):
        if args and ("stored" in str(args[0]) or str(args[0]).endswith("/sandboxes")):
            touched.extend([(event, args)] if event in ("open", "os.listdir", "os.scandir") else [])

    with audited(listener), start("dev"), Sandbox.connect("dev"):
        pass
    assert touched == []


def test_a_listing_sweeps_what_an_older_keelvm_left_unmarked(host):
    for name in ("_0123abcd", ".trash-old"):
        (Folder.named("any").path.with_name(name) / "disk").mkdir(parents=True)
    assert states() == {}
    eventually(lambda: not leftovers(host.home))
