"""Pools, on the fake driver."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from keelvm import AsyncPool, BootError, Pool, Sandbox, SandboxError
from qemu_tests.support import describe, processes_of
from tests.lifecycle.support import BOTH, SMALL, assert_no_leftovers, contents, states, used
from tests.support import eventually


def is_full(pool, size):
    return repr(pool) == f"<Pool with {size} of {size} waiting>"


def test_each_is_handed_out_once_and_replaced(host):
    with used() as source:
        source.snapshot("saved")
    with Pool(2, snapshot="saved") as pool:
        waiting = states().keys()
        assert is_full(pool, 2)
        with ThreadPoolExecutor(5) as threads:
            boxes = list(threads.map(lambda _: pool.take(), range(5)))
        assert len({box.files.read("/run/hostname") for box in boxes}) == 5
        assert waiting < {box.name for box in boxes}
        assert all(contents(box) == BOTH for box in boxes)
        eventually(lambda: is_full(pool, 2))
        assert len(states()) == 7
    assert states().keys() == {box.name for box in boxes}
    for box in boxes:
        box.stop()
    assert_no_leftovers(host.home)
    with pytest.raises(SandboxError, match="the pool is closed"):
        pool.take()


def test_labels_secrets_ports_and_the_lifetime_come_with_the_take():
    options = {"labels": {"team": "a"}, "allow": ["example.com"], "lifetime": 500, "ports": ["80"]}
    with Pool(1, **SMALL, **options) as pool:
        [waiting] = Sandbox.list()
        assert (waiting.ends_at, waiting.ports) == (None, ["127.0.0.1:0:80"])
        began = time.time()
        with pool.take(labels={"task": "17"}, secrets={"KEY@example.com": "hush"}) as box:
            [info] = Sandbox.list(labels={"task": "17"})
            assert (info.name, info.labels) == (waiting.name, {"team": "a", "task": "17"})
            assert (info.secrets, info.ports != waiting.ports) == (["KEY@example.com"], True)
            assert info.ends_at >= began + 500
            box.pause()
            box.resume()  # The handle holds the secret's value.
        with pool.take() as box:
            assert (describe(box.name).labels, describe(box.name).secrets) == ({"team": "a"}, [])


def test_a_member_that_dies_is_replaced(host):
    with Pool(1, **SMALL) as pool:
        [dead] = states()
        os.kill(processes_of(dead)[1], signal.SIGKILL)
        eventually(lambda: dead not in states() and is_full(pool, 1))
        [dead] = states()
        os.kill(processes_of(dead)[0], signal.SIGKILL)
        with pool.take() as box:  # Before or after the pool has noticed.
            assert box.name != dead
            box.files.write("/alive", "")
    assert_no_leftovers(host.home)


def test_a_start_that_fails_is_raised_and_the_pool_recovers(host):
    host.fail("vmm.start", always=True)
    with pytest.raises(BootError), Pool(2, **SMALL):
        pass
    assert states() == {}
    pool = Pool(1, **SMALL)
    with pytest.raises(BootError):
        pool.take()
    host.on_step = lambda name, pid: None
    eventually(lambda: is_full(pool, 1))
    pool.close()
    assert_no_leftovers(host.home)


def test_mistakes_are_refused_and_cost_no_sandbox():
    for size, options, reason in [(0, {}, "1 to"), (1, {"ports": ["8080:80"]}, "share the port")]:
        with pytest.raises(SandboxError, match=reason):
            Pool(size, **options)
    with Pool(1, **SMALL) as pool:
        before = states()
        with pytest.raises(SandboxError, match="label's key"):
            pool.take(labels={"a b": ""})
        assert states() == before


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_take_leaves_nothing(host, backend):
    async def main():
        async with AsyncPool(1, **SMALL) as pool, pool.take():
            with host.holding("vmm.start") as reached:
                async with anyio.create_task_group() as group:
                    group.start_soon(lambda: pool.take().__aenter__())
                    await anyio.to_thread.run_sync(reached.wait)
                    group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert states() == {}
    assert_no_leftovers(host.home)


def test_a_refill_has_the_files_and_the_labels_that_the_pool_was_made_with(tmp_path, monkeypatch):
    with used(labels={"team": "a"}) as source:
        source.snapshot("saved")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules").write_text("example.com")
    with Pool(1, snapshot="saved", allow=["@rules"]) as pool, pool.take():
        monkeypatch.chdir("/")
        with pool.take(), pool.take(labels={"task": "1"}) as box:
            info = describe(box.name)
    assert (info.allow, info.labels) == (["example.com"], {"team": "a", "task": "1"})
