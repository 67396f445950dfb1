"""Racing a sandbox's verbs, with failures and cancels among them, against a simple model.

The model knows which sandboxes there have been, and what each has acknowledged writing. It does
not say who wins a race, only what may be true afterwards.
"""

import errno
import itertools
from collections import Counter
from contextlib import ExitStack

import anyio
import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from keelvm import AsyncSandbox, NoSuchSandbox, Sandbox, SandboxError
from keelvm.home import folders
from keelvm.sandbox import handle_of
from tests.fakes.host import fake_host
from tests.fakes.vmm import CORRUPT
from tests.lifecycle.support import SMALL, assert_no_leftovers, catch_up, settle
from tests.support import eventually
from vsock_rpc import GuestLost

NAME = "dev"
RULES = ["example.com"]
OPTIONS = {"lifetime": 1000, "allow": RULES, "exist_ok": True}
AS_BEFORE = object()
# The state that each verb leaves if it returns and had no rival.
VERBS = {
    "start": "running",
    "warm": "running",
    "snapshot": AS_BEFORE,
    "fork": "running",
    "pause": "paused",
    "resume": "running",
    "stop": "stopped",
    "force": "stopped",
    "remove": None,
}
ENDS_MEMORY = {"stop", "force", "remove"}
MOMENTS = [0, 0, 0.005, 0.02, 0.05, 0.1]


async def perform(verb):
    if verb in ("start", "warm"):
        box = await AsyncSandbox.start(NAME, **SMALL | {"warm": verb == "warm"}, **OPTIONS)
        return await box.aclose()
    async with AsyncSandbox.connect(NAME, stopped_ok=True) as box:
        result = await (box.stop(force=True) if verb == "force" else getattr(box, verb)())
    with anyio.CancelScope(shield=True):
        for copy in result if verb == "fork" else ():
            await copy.stop()
    return None


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, spawn, counts):
        super().__init__()
        self.resources = ExitStack()
        self.host = self.resources.enter_context(fake_host(spawn))
        self.counts = counts
        self.state = None
        self.handle = None  # On the sandbox that has the name.
        self.removed = []  # Handles on those that had it before.
        self.disk = self.memory = None  # What was last written, and must still be there.
        self.numbers = itertools.count()

    def teardown(self):
        with self.resources:
            for handle in filter(None, [self.handle, *self.removed]):
                handle.close()

    @rule(rng=st.randoms(use_true_random=True))
    def step(self, rng):
        """Drawn evenly: hypothesis's own draws favour the first verb, and no rival."""
        if self.state != "running" and rng.random() < 0.5:
            self.race([("start", 0, None)], None)
            assert self.state == "running"
        racers = [
            (rng.choice(list(VERBS)), rng.choice(MOMENTS), rng.choice([None] * 15 + MOMENTS))
            for _ in range(rng.randint(1, 3))
        ]
        self.race(racers, rng.choice([None, None, rng.randrange(8)]))

    def race(self, racers, failing):
        """Each racer is a verb, its delay, and when it is cancelled. One VMM step may fail."""
        outcomes, steps = [], itertools.count()

        def on_step(name, pid):
            if next(steps) == failing:
                self.counts["failed steps"] += 1
                raise OSError(errno.EIO, "")

        async def run(verb, delay, cancel_after):
            await anyio.sleep(delay)
            with anyio.move_on_after(cancel_after) as scope:
                try:
                    outcomes.append(await perform(verb))
                except (SandboxError, GuestLost, OSError) as error:
                    outcomes.append(error)
            self.counts["verbs"] += 1
            self.counts["cancels"] += scope.cancelled_caught

        async def run_all():
            with anyio.fail_after(120):
                async with anyio.create_task_group() as group:
                    for racer in racers:
                        group.start_soon(run, *racer)

        note(f"From {self.state}: {racers}, with step {failing} failing")
        self.host.on_step = on_step
        anyio.run(run_all)
        self.host.on_step = lambda name, pid: None
        self.counts["races"] += len(racers) > 1
        assert not any(CORRUPT in str(outcome) for outcome in outcomes)
        self.check([verb for verb, *_ in racers], outcomes)

    def check(self, verbs, outcomes):
        assert {folder.name for folder in folders.every()} <= {NAME}
        catch_up(NAME, *RULES)
        before, self.state = self.state, settle().get(NAME)
        assert_no_leftovers(self.host.home)
        if len(verbs) == 1 and outcomes == [None] and (before or verbs[0] in ("start", "warm")):
            assert self.state == (before if (after := VERBS[verbs[0]]) is AS_BEFORE else after)
        if self.handle and not handle_of(self.handle).folder.exists():
            assert "remove" in verbs
            self.removed.append(self.handle)
            self.handle = self.disk = self.memory = None
        if ENDS_MEMORY & set(verbs):
            self.memory = None
        assert not (self.memory and self.state == "stopped")
        if self.state:
            self.handle = self.handle or Sandbox.connect(NAME, stopped_ok=True)
            [info] = Sandbox.list()
            assert (info.allow, info.lifetime) == (RULES, 1000)
        if self.state == "running":
            assert info.ends_at
            eventually(lambda: self.handle.files.read("/run/waiting") == b"accept")
            for path, text in (("/disk", self.disk), ("/run/memory", self.memory)):
                assert text is None or self.handle.files.read_text(path) == text
            self.disk = self.memory = str(next(self.numbers))
            for path in ("/disk", "/run/memory"):
                self.handle.files.write(path, self.disk)

    @invariant()
    def old_handles_reach_nothing(self):
        if self.removed and self.state:
            for verb in ("ping", "pause", "resume", "stop", "remove"):
                with pytest.raises(NoSuchSandbox):
                    getattr(self.removed[-1], verb)()
                self.counts["calls on old handles"] += 1
            assert settle() == {NAME: self.state}

    @invariant()
    def snapshots_are_whole(self):
        for info in Sandbox.list_snapshots():
            with Sandbox.start(snapshot=info.name) as copy:
                copy.ping()
            Sandbox.remove_snapshot(info.name)
            self.counts["copies of snapshots"] += 1


def explore(spawn, number, histories):
    """Returns counts of what was done. A race cannot be replayed, so nothing is shrunk."""
    counts = Counter()
    chosen = settings(
        max_examples=histories,
        stateful_step_count=10,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(lambda: Lifecycle(spawn, counts)), settings=chosen)
    return counts
