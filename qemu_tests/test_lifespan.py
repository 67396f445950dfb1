"""--lifetime and --idle-timeout. Each check is of a least time, and none of a speed."""

import time

import pytest

from keelvm import NotRunning, Sandbox
from qemu_tests.support import describe, is_clean, make_harness
from tests.support import eventually, keelvm

BUSY = """
command = '''
while :; do
    if [ -e /busy ]; then : > /run/keelvm/awake; echo >> /beats; fi
    if [ "$(busybox wc -l < /beats)" = 8 ]; then busybox rm -f /busy; fi
    sleep 1
done 2> /dev/null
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
    box = Sandbox.start(
        "timed",
        image=busybox_image,
        harnesses=[busy],
        lifetime=15,
        idle_timeout=900,
    )
    box.spawn(["sh", "-c", "trap 'echo told > /end; exit' TERM; sleep 999 & wait"], detach=True)
    first = describe("timed").ends_at
    box.extend("1s", idle_timeout=1)
    Sandbox.start("timed", exist_ok=True, lifetime=1).close()
    assert describe("timed").ends_at == pytest.approx(first, abs=0.1)
    box.extend(first - time.time() + 3)
    stops("timed", "its lifetime was over")
    assert time.time() > first + 3
    box.close()

    keelvm("start", "timed", "--lifetime", "0", "--idle-timeout", "5s", check=True)
    with Sandbox.connect("timed") as box:
        assert (box.files.read("/end"), describe("timed").ends_at) == (b"told\n", None)
        box.files.write("/busy", "")
        began = time.monotonic()
    stops("timed", "it was idle for 5 s")
    assert time.monotonic() > began + 7 + 5  # The service's eight beats, and then the timeout.
    keelvm("rm", "timed", check=True)
