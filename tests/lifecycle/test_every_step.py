"""A failure and a cancel at every step of every verb, in the caller and in the supervisor."""

import asyncio
import errno
import itertools
import os
import re
import threading
from contextlib import suppress
from typing import NamedTuple

import anyio
import pytest

from keelvm import AsyncSandbox, Sandbox, SandboxError
from keelvm.home import folders, prune, warm
from qemu_tests.support import alive
from tests.fakes import steps
from tests.lifecycle.support import (
    BOTH,
    SMALL,
    assert_no_leftovers,
    catch_up,
    contents,
    settle,
    start,
    used,
)
from tests.support import eventually

SETTINGS = {"lifetime": 1000, "allow": ["example.com"]}
WARM = {"warm": True}
GONE = None


class Case(NamedTuple):
    before: str | None  # The state of the sandbox "dev".
    verb: object
    after: str | None  # If the verb returns.
    otherwise: set  # The states that an error or a cancel may leave.


async def start_dev(**options):
    await (await AsyncSandbox.start("dev", **options)).aclose()


def on_dev(name, **arguments):
    async def verb():
        async with AsyncSandbox.connect("dev", stopped_ok=True) as box:
            result = await getattr(box, name)(**arguments)
            return result if name == "fork" else None

    return verb


CASES = {
    "create": Case(GONE, lambda: start_dev(**SMALL, **SETTINGS), "running", {GONE}),
    "boot": Case("stopped", start_dev, "running", {"stopped"}),
    "first warm": Case(GONE, lambda: start_dev(**SMALL | WARM, **SETTINGS), "running", {GONE}),
    "copy": Case("a snapshot", lambda: start_dev(snapshot="saved"), "running", {GONE}),
    "snapshot": Case("running", on_dev("snapshot"), "running", {"running"}),
    "fork": Case("running", on_dev("fork", count=2), "running", {"running"}),
    "restore": Case("saved", on_dev("restore", snapshot="saved"), "running", {"running"}),
    "pause": Case("running", on_dev("pause"), "paused", {"running", "paused"}),
    "resume": Case("paused", on_dev("resume"), "running", {"running", "paused"}),
    "stop": Case("running", on_dev("stop"), "stopped", {"running", "stopped"}),
    "stop paused": Case("paused", on_dev("stop"), "stopped", {"paused", "stopped"}),
    "remove": Case("running", on_dev("remove"), GONE, {"running", "stopped", GONE}),
}


def arrange(state):
    if state is GONE:
        return
    box = used("dev", **SETTINGS)
    if state == "a snapshot":
        box.snapshot("saved")
        box.remove()
    elif state == "saved":
        box.snapshot("saved")
    elif state != "running":
        box.pause() if state == "paused" else box.stop()
    box.close()


def clear():
    for info in Sandbox.list():
        Sandbox.connect(info.name, stopped_ok=True).remove()
    for info in Sandbox.list_snapshots():
        Sandbox.remove_snapshot(info.name)
    for path in warm.every():
        warm.discard(path)


def disturbed(host, verb, number, how):
    """Run the verb, with its step of that number disturbed. Returns that step and the outcome."""
    counter, hit, outcome = itertools.count(), [], []

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def on_step(name, pid):
            if next(counter) != number:
                return
            hit.append(name)
            if how == "failure":
                raise OSError(errno.ENOSPC, "")
            delivered = threading.Event()
            with suppress(RuntimeError):  # The verb has returned.
                loop.call_soon_threadsafe(task.cancel if how == "Task.cancel" else scope.cancel)
                loop.call_soon_threadsafe(delivered.set)
                delivered.wait(0.05)  # In vain if the loop's own thread is taking the step.

        outcome.append(asyncio.CancelledError())
        with anyio.CancelScope() as scope:
            host.on_step, steps.Audit.listener = on_step, steps.report_changes
            try:
                outcome.append(await verb())
            except (SandboxError, OSError) as error:
                outcome.append(error)
            finally:
                host.on_step, steps.Audit.listener = lambda name, pid: None, None

    with suppress(asyncio.CancelledError):
        asyncio.run(main())
    return next(iter(hit), None), outcome[-1]


def check(host, case, step, outcome):
    failed = isinstance(outcome, BaseException)
    copies = {copy.name for copy in outcome} if isinstance(outcome, list) else set()
    if step and re.match(r"remove |rmdir |open \.lock|rename _", step):
        prune.remove_unused()  # What could not be deleted is left for this, or for a sweep.
    # Before any listing, since that would sweep.
    assert {folder.name for folder in folders.every()} - {"dev"} == copies
    catch_up("dev", *SETTINGS["allow"])
    state = settle().get("dev")
    assert state in (case.otherwise if failed else {case.after})
    assert_no_leftovers(host.home)
    supervisors = {folder.supervisor_pid() for folder in folders.every() if folder.in_use()}
    eventually(lambda: not any(map(alive, host.pids - supervisors - {os.getpid()})))
    host.pids &= supervisors  # A case uses more pids than there are, so others get those again.
    if state is GONE:
        return
    with Sandbox.start("dev", exist_ok=True) as box:
        [info] = [info for info in Sandbox.list() if info.name == "dev"]
        assert (info.allow, bool(info.ends_at)) == (SETTINGS["allow"], True)
        eventually(lambda: box.files.read("/run/waiting") == b"accept")  # The gateway lives.
        assert not list(host.home.glob("sandboxes/dev/*.draft*"))
        if case.before is not GONE:
            has_memory = "stopped" not in (case.before, state)
            assert contents(box) == (BOTH if has_memory else {"disk"})
    for saved in Sandbox.list_snapshots():
        assert not isinstance(outcome, Exception) or saved.name == "saved"
        with start(snapshot=saved.name) as copy:
            assert contents(copy) == BOTH


@pytest.mark.parametrize(
    "how",
    [
        pytest.param("failure", marks=pytest.mark.slow),
        pytest.param("Task.cancel", marks=pytest.mark.slow),
        pytest.param("cancel scope", marks=pytest.mark.huge),  # A shield is enough against this.
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_each_step_leaves_a_named_state_with_its_settings(host, monkeypatch, name, how):
    monkeypatch.setenv(steps.ALL, "1")
    case = CASES[name]
    start().stop()  # The store's files are made once.
    for number in itertools.count():
        arrange(case.before)
        step, outcome = disturbed(host, case.verb, number, how)
        print(number, step, repr(outcome))
        check(host, case, step, outcome)
        clear()
        if step is None:
            break
    assert not isinstance(outcome, BaseException)
    assert number > 3
