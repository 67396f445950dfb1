"""From launch to the first command's result, and what stored sandboxes add to that."""

import os
import shutil
from unittest import mock

from keelvm import Pool, Sandbox
from qemu_tests.benchmarks import floors, peers
from qemu_tests.benchmarks.report import clocked, timed
from qemu_tests.support import describe
from tests.fakes.host import fake_host, forkserver
from tests.support import eventually

STORED = 1000


def starts(report, scratch):
    """On the default image and kernel, with no option but the one that is compared."""
    boxes = []

    def first_result(open_box):
        boxes.append(open_box())
        boxes[-1].run(["true"], check=True)

    def start(**options):
        first_result(lambda: Sandbox.start(**options))

    def settle():
        while boxes:
            boxes.pop().stop()
        eventually(lambda: "1 of 1" in repr(pool))  # A refill would slow the next contender.

    with mock.patch.dict(os.environ, KEELVM_IMAGE="default"), Pool(1) as pool:
        start(warm=False)
        steps = {name: [uptime] for name, uptime in boxes[-1].info().timeline.items()}
        report.add("PID 1's steps, in uptime", "s", steps)
        contenders = {
            "Quicksand": peers.quicksand(describe(boxes[-1].name).accel, scratch),
            "an init that does nothing": clocked(floors.empty_boot(boxes[-1], scratch)),
            "cold": clocked(lambda: start(warm=False)),
            "by default": clocked(start),
            "from a pool": clocked(lambda: first_result(pool.take)),
        }
        time = report.race("Launch to first command", contenders, 7, settle, slow=["Quicksand"])
        settle()
    for name, least in {"by default": 30, "from a pool": 300}.items():
        ratio = time["Quicksand"] / time[name]
        report.target(f"Start {name}, against Quicksand", ratio, least=least, chart=True)


def stored(report, scratch):
    """On the fake driver, since a real boot would hide the host's share of a start."""

    def start_in(home):
        with mock.patch.dict(os.environ, KEELVM_HOME=str(scratch / home)):
            return timed(lambda: Sandbox.start(disk_size="256M", warm=False).stop())

    with forkserver() as spawn, fake_host(spawn):
        with Sandbox.start("model", disk_size="256M", warm=False):
            model = describe("model").folder
        ignored = shutil.ignore_patterns("*.sock", "*.ext4")
        for number in range(STORED):
            shutil.copytree(model, scratch / f"full/sandboxes/s{number}", True, ignored)
        contenders = {"none": lambda: start_in("empty"), f"{STORED:,}": lambda: start_in("full")}
        few, many = report.race("A start and a stop, by stored sandboxes", contenders, 41).values()
    report.target(f"A start among {STORED:,} sandboxes, against none", many / few, most=1.2)
