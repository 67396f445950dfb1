"""Short calls are served without the event loop, and one that is stuck holds up no other."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import vsock_rpc
from initd import threads
from tests.support import Cutter, eventually, sh

# As on a filesystem that hangs, a mkdir or a commit lasts until the file `go` is there.
STUCK = """
import os, runpy, time
def stuck(function):
    def call(*args, **options):
        with open("begun", "a") as begun:
            begun.write("x")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return function(*args, **options)
    return call
os.mkdir, os.fchmod = stuck(os.mkdir), stuck(os.fchmod)
runpy.run_module("initd", run_name="__main__")
"""
# However busy this machine is, a command has the time to end.
PATIENT = """
import runpy
from initd.jobs import batching, children, job
job._BRIEF_SECONDS, children._AFTER_OUTPUT_MS = 60, 60_000
runpy.run_module("initd", run_name="__main__")
"""


@contextmanager
def serving(folder, script):
    words = [sys.executable, "-c", script, "--listen", address := f"unix:{folder}/s"]
    with subprocess.Popen(words, cwd=folder) as process:
        try:
            with vsock_rpc.connect(address) as guest:
                yield guest
        finally:
            process.kill()


def test_short_calls_do_not_wake_the_loop(sockets):
    def wakeups():
        words = Path(f"/proc/{pid}/task/{pid}/status").read_text().split()
        return int(words[words.index("voluntary_ctxt_switches:") + 1])

    with serving(sockets, PATIENT) as guest:
        pid, path, rounds = guest.info().pid, sockets / "file", 100
        reader = guest.spawn("cat >/dev/null", stdin=True)
        before = wakeups()
        for number in range(rounds):
            guest.files.write(path, b"%d" % number, sync=False)
            assert guest.files.read(path) == guest.run(["cat", path]).stdout == b"%d" % number
            guest.files.remove(path)
            reader.stdin.write("line\n")
            guest.ping()
        assert wakeups() - before < rounds / 2  # It does accept the connections.


def test_a_shells_answer_is_not_held_back_for_more_output(sockets):
    """Its command goes to one job, and its output comes from another."""
    script = PATIENT.replace("runpy.run", "batching._DELAY = 3600; runpy.run")
    with serving(sockets, script) as guest:
        guest.run(["cat"], input="x")  # Or the relay's greeting would start a wait.
        with guest.shell() as shell:
            said = [shell.run(f"echo {number}", timeout=30).stdout for number in range(3)]
    assert said == [b"0\n", b"1\n", b"2\n"]


@pytest.mark.parametrize("count", [1, threads.COUNT + 2])
def test_stuck_calls_hold_up_no_others_and_still_run_once(sockets, count):
    begun = sockets / "begun"
    begun.touch()
    with (
        ThreadPoolExecutor(2 * count) as pool,
        serving(sockets, STUCK) as guest,
        Cutter(guest.address, sockets / "cutter") as cutter,
        vsock_rpc.connect(cutter.address) as shaky,
    ):
        calls = []
        for n in range(count):
            calls.append(pool.submit(shaky.files.mkdir, sockets / f"d{n}", exist_ok=False))
            write = shaky.files.write
            calls.append(pool.submit(write, sockets / f"f{n}", "once", append=True, mode=0o600))
        eventually(lambda: begun.stat().st_size == len(calls))
        for name in "abc":
            cutter.cut_all()
            guest.files.write(sockets / name, "fine")
            assert guest.files.read_text(sockets / name) == "fine"
            assert sh(guest, "echo fine") == "fine\n"
        assert not any(call.done() for call in calls)
        (sockets / "go").touch()
        for call in calls:
            call.result()
    assert begun.stat().st_size == len(calls)
    for n in range(count):
        assert os.path.isdir(sockets / f"d{n}")
        assert (sockets / f"f{n}").read_text() == "once"
