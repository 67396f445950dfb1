"""A remote host beside a local one, and the cost of a start among many sandboxes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from keelvm import Sandbox
from qemu_tests.benchmarks.report import clocked, timed
from qemu_tests.e2b_api.support import Server
from tests import remote as support
from tests.fakes.host import fake_host, forkserver

MARKS = (200, 2000)
RUNNING = 500  # Each fake sandbox is two real processes, so older ones are paused.
SAMPLE = 100
SMALL = {"disk_size": "256M", "warm": False}


def remote(report, scratch):
    """One guest, called directly and through a server over TLS on loopback."""
    pem, ca = support.certificate(scratch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEELVM_CA", str(ca))
        (server := Server(patch, "--listen=127.0.0.1", f"--tls-cert={pem}")).start()
        try:
            with Sandbox.start() as far, Sandbox.connect(far.name, host="") as near:
                boxes = {"local": near, "remote": far}
                near.run(
                    "head -c 1M /dev/urandom > /a; for n in $(seq 256); do cat /a; done > /big"
                )
                near.run(["sync"])
                runs = {name: clocked(lambda b=box: b.run(["true"])) for name, box in boxes.items()}
                seconds = report.race("Run `true`", runs, 200)
                report.target(
                    "A remote run, against a local one",
                    seconds["remote"] / seconds["local"],
                    most=1.3,
                )
                downloads = {
                    name: clocked(lambda b=box: b.files.download("/big", scratch / "big"))
                    for name, box in boxes.items()
                }
                seconds = report.race("A file of 256 MiB out", downloads, 7)
                report.target(
                    "A remote download's share of the local speed",
                    seconds["local"] / seconds["remote"],
                    least=0.7,
                )
        finally:
            server.stop()


def many(report, scratch):
    """On the fake driver, with no VM: this is the control path alone, through a server over TLS."""
    pem, ca = support.certificate(scratch)
    boxes, seconds, rates = [], {}, {}

    def start(_=None):
        boxes.append(box := Sandbox.start(host=server.url, **SMALL))
        box.close()

    def fill(count):
        while len(boxes) < count:
            list(threads.map(start, range(min(SAMPLE, count - len(boxes)))))
            due = boxes[fill.paused : max(0, len(boxes) - RUNNING)]
            list(threads.map(Sandbox.pause, due))
            fill.paused += len(due)

    fill.paused = 0
    with (
        pytest.MonkeyPatch.context() as patch,
        forkserver() as spawn,
        fake_host(spawn),
        support.serving(pem, limit=10 * max(MARKS)) as server,
        ThreadPoolExecutor(2 * os.cpu_count()) as threads,
    ):
        patch.setenv("KEELVM_CA", str(ca))
        for mark in MARKS:
            fill(mark - SAMPLE // 2)
            seconds[f"{mark:,}"] = [timed(start) for _ in range(SAMPLE // 2)]
            rates[f"{mark:,}"] = [SAMPLE / timed(lambda: list(threads.map(start, range(SAMPLE))))]
    few, most = report.add("A fake start, by the sandboxes that exist", "s", seconds).values()
    report.add("Fake starts in a second, several at once", "", rates)
    report.target(f"A fake start among {MARKS[1]:,}, against {MARKS[0]}", most / few, most=1.2)
