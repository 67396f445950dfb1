"""What takes minutes to show. The shared VM starts it, and this file's name puts it last."""

import time


def test_after_two_minutes_a_detached_job_runs_and_an_ownerless_one_has_been_killed(guest, shared):
    time.sleep(max(0, shared.since + 120 - time.monotonic()))
    assert guest.attach("detached").info().outcome is None
    assert guest.run(["pgrep", "-cfx", "sleep 3600"]).stdout == b"1\n"
