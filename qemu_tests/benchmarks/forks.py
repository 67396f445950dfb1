"""Snapshots and forks of a sandbox that has done work, beside those of a fresh one."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keelvm import Sandbox
from keelvm.home.folders import Folder
from qemu_tests.benchmarks.report import clocked, timed
from qemu_tests.support import memory_held

ROUNDS = 3
# Data that cannot be left out as zeros, at more than the speed of an emulated /dev/urandom.
WRITE = "head -c 1M /dev/urandom > /piece; for n in $(seq 32); do cat /piece; done > /part; "
WRITE += "for n in $(seq 64); do cat /part; done > /big"
USE_MEMORY = ["python3", "-c", "b'x' * 600_000_000"]


def disk_used():
    """By all of KEELVM_HOME, in MB. A file that has several names counts once."""
    found = [path.lstat() for path in Path(os.environ["KEELVM_HOME"]).rglob("*")]
    return sum({status.st_ino: status.st_blocks for status in found}.values()) * 512 / 1e6


def ram(box):
    return memory_held(box.name) / 1e6


def snapshot(box):
    """Its name, its seconds, and those for which the guest served no call."""
    folder, held = Folder.existing(box.name), []
    with ThreadPoolExecutor(1) as thread:
        began, saving = time.perf_counter(), thread.submit(box.snapshot)
        while not saving.done():
            if folder.is_saving():
                held.append(time.perf_counter())
            time.sleep(0.01)
        return saving.result(), time.perf_counter() - began, held[-1] - held[0]


def forks(report, scratch):
    copies = []

    def use(boxes):
        copies.extend(boxes)
        for box in boxes:
            box.run(["true"], check=True)

    def stop_copies():
        while copies:
            copies.pop().stop()

    with Sandbox.start() as fresh, Sandbox.start() as used:
        boxes, names = {"fresh": fresh, "used": used}, {}
        times = {f"{kind}, {part}": [] for kind in boxes for part in ("in all", "standing still")}
        for _ in range(ROUNDS):
            used.run(WRITE, check=True)
            for kind, box in boxes.items():
                if kind in names:
                    Sandbox.remove_snapshot(names[kind])
                names[kind], whole, still = snapshot(box)
                times[f"{kind}, in all"].append(whole)
                times[f"{kind}, standing still"].append(still)
        seconds = report.add("A snapshot, fresh and after writing 2 GB", "s", times)
        ratio = seconds["used, standing still"] / seconds["fresh, in all"]
        report.target("A used sandbox's standstill, against a fresh snapshot", ratio, most=2)

        def start(kind):
            return clocked(lambda: use([Sandbox.start(snapshot=names[kind])]))

        def fork(kind):
            return clocked(lambda: use(boxes[kind].fork(4)))

        for title, make in {"A start from a snapshot": start, "Four forks": fork}.items():
            seconds = report.race(title, {kind: make(kind) for kind in boxes}, 5, stop_copies)
            report.target(
                f"{title}, used against fresh", seconds["used"] / seconds["fresh"], most=1.5
            )
        stop_copies()

        before = disk_used()
        names["again"] = used.snapshot()
        report.target("A second snapshot's disk, in MB", disk_used() - before, most=250)
        used.run("cat /big > /dev/null", check=True)  # So its page cache is full again.
        before = disk_used()
        report.add(
            "Four forks with a full page cache", "s", {"used": [timed(lambda: use(used.fork(4)))]}
        )
        report.target("A fork's disk, in MB", (disk_used() - before) / 4, most=50)
        report.target("A used sandbox's fork, in MB of RAM", max(map(ram, copies)), most=250)
        stop_copies()
        for name in names.values():
            Sandbox.remove_snapshot(name)

        fresh.run(USE_MEMORY, check=True)
        peak = ram(fresh)
        time.sleep(30)
        sizes = {"at once": [peak], "30 s later": [ram(fresh)]}
        left = report.add("A guest's RAM after a job has used 600 MB", "MB", sizes)["30 s later"]
        report.target("A guest that has freed 600 MB, in MB of RAM", left, most=250)
