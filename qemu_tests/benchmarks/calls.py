"""Short calls, and what an idle sandbox does."""

import time
from functools import partial

from keelvm import Sandbox
from qemu_tests.benchmarks import floors, peers
from qemu_tests.benchmarks.report import clocked
from qemu_tests.support import wakeups
from tests.support import service_status, sh

TRUE = "/static/true"
QUIET = 10


def start():
    box = Sandbox.start(kernel="tuned", image=peers.image())
    sh(box, f"mkdir /static; cp /bin/busybox {TRUE}")
    return box


def calls(report, scratch):
    with start() as box:
        rss = service_status(box, "VmRSS") / 1e6
        report.add("Memory", "MB", {"PID 1's RSS, idle": [rss]})
        report.target("PID 1's RSS in MB", rss, most=32)
        agent = peers.GuestAgent(box)
        report.race(
            "Ping",
            {"keelvm": box.ping, "qemu-guest-agent": clocked(lambda: agent.call("ping"))},
            200,
        )
        polling = {
            f"qemu-guest-agent, polled after {pause} ms": clocked(
                partial(agent.run, TRUE, pause / 1e3)
            )
            for pause in (0, 5)
        }
        contenders = {
            "bare posix_spawn": floors.spawner(box, TRUE),
            "keelvm": clocked(lambda: box.run([TRUE], check=True)),
            **polling,
        }
        seconds = report.race("Run a static `true`", contenders, 100, partial(time.sleep, 0.03))
        ratio = min(seconds[name] for name in polling) / seconds["keelvm"]
        report.target("Run `true`, against qemu-guest-agent", ratio, least=1, chart=True)


def idle(report, scratch):
    with Sandbox.start(kernel="tuned") as box:
        counts = wakeups(box, QUIET)
    report.add(f"Wake-ups in {QUIET} idle seconds", "", {k: [v] for k, v in counts.items()})
    report.target("Wake-ups while idle", sum(counts.values()), most=0)
