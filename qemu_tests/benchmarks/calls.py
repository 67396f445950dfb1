"""Short calls, and what an idle sandbox does."""

import os
import time
from contextlib import closing
from functools import partial

from keelvm import Sandbox
from qemu_tests.benchmarks import floors, peers
from qemu_tests.benchmarks.report import clocked
from qemu_tests.support import wakeups
from tests.support import noise, service_status, sh

TRUE = "/static/true"
QUIET = 10
# Between turns, so that what one contender leaves for later is not counted against the next.
settle = partial(time.sleep, 0.03)


def start():
    box = Sandbox.start(image=peers.image())
    sh(box, f"mkdir /static; cp /bin/busybox {TRUE}")
    return box


def calls(report, scratch):
    with start() as box:
        rss = service_status(box, "VmRSS") / 1e6
        report.add("Memory", "MB", {"PID 1's RSS, idle": [rss]})
        report.target("PID 1's RSS in MB", rss, most=22)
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
        seconds = report.race("Run a static `true`", contenders, 100, settle)
        ratio = min(seconds[name] for name in polling) / seconds["keelvm"]
        report.target("Run `true`, against qemu-guest-agent", ratio, least=1.12, chart=True)


def small_files(report, scratch):
    if not (program := os.environ.get("KEELVM_ENVD")):
        print("Small files: skipped, since KEELVM_ENVD does not name a build of E2B's envd")
        return
    content = noise(2000)
    with start() as box, closing(peers.Envd(box, program)) as envd:
        peer = f"envd, {envd.route}"
        writers = {
            "keelvm": clocked(lambda: box.files.write("/root/ours", content, sync=False)),
            peer: clocked(lambda: envd.write("/root/theirs", content)),
        }
        readers = {
            "keelvm": clocked(lambda: box.files.read("/root/theirs")),
            peer: clocked(lambda: envd.read("/root/ours")),
        }
        for title, contenders in (("Write 2 kB", writers), ("Read 2 kB", readers)):
            seconds = report.race(title, contenders, 100, settle)
            ratio = seconds[peer] / seconds["keelvm"]
            report.target(f"{title}, against envd", ratio, least=1, chart=True)
        assert box.files.read("/root/theirs") == envd.read("/root/ours") == content


def idle(report, scratch):
    with Sandbox.start() as box:
        counts = wakeups(box, QUIET)
    report.add(f"Wake-ups in {QUIET} idle seconds", "", {k: [v] for k, v in counts.items()})
    report.target("Wake-ups while idle", sum(counts.values()), most=0)
