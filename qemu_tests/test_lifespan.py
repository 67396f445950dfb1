"""--lifetime and --idle-timeout. Each check is of a least time, and none of a speed."""

import time

import pytest

from keelvm import NotRunning, Sandbox
from qemu_tests.support import describe, is_clean, make_harness
from tests.support import eventually, keelvm

BUSY = """
command = '''
if [ -e /busy ]; then
    for beat in 1 2 3 4 5 6 7 8; do : > /run/keelvm/awake; echo >> /beats; sleep 1; done
    busybox rm /busy
fi
sleep 9999
'''
"""


def stops(name, reason):
    eventually(lambda: describe(name).state == "stopped", 120)
    with pytest.raises(NotRunning, match=reason):
        Sandbox.connect(name)
    assert is_clean(name)


@pytest.mark.slow
def test_each_limit_ends_in_a_clean_shutdown_and_none_is_shortened(busybox_image, tmp_path):
    busy = make_harness(tmp_path, "busy", "/opt/busy", {}, BUSY)
    limits = {"lifetime": 900, "idle_timeout": 900}
    with Sandbox.start("timed", image=busybox_image, harnesses=[busy], **limits) as box:
        box.spawn(["sh", "-c", "trap ': > /busy' TERM; : > /up; sleep 999 & wait"], detach=True)
        eventually(lambda: box.files.exists("/up"))
        first = describe("timed").ends_at
        box.extend("1s", idle_timeout=1)
        Sandbox.start("timed", exist_ok=True, lifetime=1).close()
        assert describe("timed").ends_at == pytest.approx(first, abs=60)
        box.extend(2000)
        assert describe("timed").ends_at > first + 1000

    keelvm("start", "timed", "--lifetime", "0", "--idle-timeout", "5s", check=True)
    stops("timed", "it was idle for 5 s")
    began = time.monotonic()
    keelvm("start", "timed", "--lifetime", "5s", "--idle-timeout", "0", check=True)
    stops("timed", "its lifetime was over")
    assert time.monotonic() > began + 5

    with Sandbox.start("timed", lifetime=0) as box:
        assert box.files.read("/beats") == b"\n" * 8  # The service kept it awake past the timeout.
        assert describe("timed").ends_at is None
        box.remove()


@pytest.mark.slow
def test_waiting_for_a_service_that_is_slower_than_the_idle_timeout_is_use(tmp_path):
    manifest = 'command = "sleep 12; touch /run/up; exec sleep 999"\nready = { file = "/run/up" }'
    disk = make_harness(tmp_path, "slow", "/opt/slow", manifest=manifest)
    with Sandbox.start(harnesses=[disk], idle_timeout=8, wait=True) as box:
        assert box.files.exists("/run/up")
