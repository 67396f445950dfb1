"""Restart policies and back-off, on a clock that jumps."""

import pytest
import trio

from harness_loader.manifest import Manifest, Ready
from harness_loader.services import Service, StartError


class Run:
    id = "run"

    def __init__(self, lasts, code):
        self._end = trio.CancelScope(deadline=trio.current_time() + lasts)
        self.code = code
        self.killed = False

    async def wait(self):
        with self._end:
            await trio.sleep_forever()
        return self.code

    async def kill(self):
        self.killed, self.code = True, 143
        self._end.cancel()

    def last_output(self):
        return b"last words"


class Spawner:
    """Plays (seconds, exit code) for each run, and the last one over and over."""

    def __init__(self, *script):
        self._script = list(script)
        self.starts, self.runs, self.envs = [], [], []

    async def start(self, spec, env):
        assert all(run.killed for run in self.runs)
        self.starts.append(round(trio.current_time(), 3))
        self.envs.append(env)
        if not self._script:
            raise StartError("no such program")
        self.runs.append(Run(*(self._script.pop(0) if self._script[1:] else self._script[0])))
        return self.runs[-1]

    async def succeeds(self, spec, env, command):
        return False


@pytest.fixture
def supervise(nursery):
    async def run(spawner, seconds, **fields):
        service = Service(Manifest("s", "/opt/s", command="x", **fields), spawner, lambda: None)
        nursery.start_soon(service.supervise)
        await trio.sleep(seconds)
        return service

    return run


@pytest.mark.parametrize(
    ("policy", "code", "state", "again"),
    [
        (None, 0, "exited", False),
        (None, 1, "failed", True),
        ("always", 0, "failed", True),
        ("never", 0, "exited", False),
        ("never", 1, "failed", False),
    ],
)
async def test_the_policy_decides(supervise, autojump_clock, policy, code, state, again):
    service = await supervise(Spawner((0, code)), 60, restart=policy)
    assert (service.state, service.restarts > 0) == (state, again)


async def test_the_delay_doubles_up_to_a_limit_and_a_failed_one_can_recover(
    supervise, autojump_clock
):
    spawner = Spawner(*[(0, 3)] * 11, (999, 0))
    service = await supervise(spawner, 100)
    delays = [round(b - a, 3) for a, b in zip(spawner.starts, spawner.starts[1:], strict=False)]
    assert delays == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30]
    assert (service.state, service.last_output) == ("failed", b"last words")
    assert service.problem == "it exited with code 3"
    await trio.sleep(20)
    assert (service.state, service.restarts) == ("ready", 11)


async def test_a_long_run_wipes_the_slate(supervise, autojump_clock):
    spawner = Spawner((20, 1))
    service = await supervise(spawner, 210)
    assert (service.state, service.restarts, spawner.starts[-1]) == ("ready", 10, 201)


async def test_one_that_is_never_ready_is_killed_and_has_failed(supervise, autojump_clock):
    spawner = Spawner((999, 0))
    service = await supervise(spawner, 6, ready=Ready(command="no", timeout=5))
    assert (service.state, service.problem) == ("failed", "it was not ready after 5 s")
    assert spawner.runs[0].killed


async def test_one_that_cannot_start_says_why(supervise, autojump_clock):
    service = await supervise(Spawner(), 5)
    assert (service.state, service.problem) == ("failed", "it could not start: no such program")


async def test_only_a_new_environment_restarts_it(supervise, autojump_clock):
    spawner = Spawner((999, 0))
    service = await supervise(spawner, 5)
    for _ in range(2):
        service.set_env({b"A": b"1"})
        await trio.sleep(5)
    assert (service.state, spawner.envs) == ("ready", [{}, {b"A": b"1"}])
