"""What copies take of the host, in memory and at their start, beside the release before."""

import ctypes
import json
import os
import select
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from keelvm.vmm import usage
from keelvm_build.images import bases, making
from qemu_tests.benchmarks.report import timed
from qemu_tests.support import saved_mapping
from tests.releases import versions

CROWD = 20
BEFORE = versions.RELEASES[-1]
OLD, NEW = BEFORE[:7], "today"
PROGRAMS = "python3 -c 'import json'; node -e 1; pip --version; "
PROGRAMS += "echo 'int main() {}' | gcc -x c - -o /tmp/a"
SIZE = 128 << 20
# What appears or goes in a sandbox's folder, and what has then been done.
CREATE, MOVED_FROM, MOVED_TO = 0x100, 0x40, 0x80
MARKS = {
    "planning, and the folder": (CREATE, "vmm.log"),
    "the supervisor's start": (CREATE, "vmm.sock"),
    "QEMU's launch, and any copy of RAM": (CREATE, "control.sock"),
    "QEMU's start, and loading the state": (MOVED_FROM, "paused"),
    "letting the guest run": (MOVED_FROM, ".draft-"),
}


@contextmanager
def both(scratch):
    """For each version, a function that sends `copies.py` a request. `version` is on it too."""

    def ask(process, verb, **arguments):
        print(json.dumps([verb, arguments]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    (scratch / OLD).mkdir()
    found = {OLD: versions.unpack(BEFORE, scratch / OLD), NEW: versions.TODAY}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        asks = {}
        for name, version in found.items():
            env = version.env | {"KEELVM_HOME": str(scratch / f"home of {name}")}
            env.pop("PYTHONDONTWRITEBYTECODE", None)
            command = version.command(Path(__file__).with_name("copies.py"))
            asks[name] = partial(
                ask, stack.enter_context(subprocess.Popen(command, env=env, **pipes))
            )
            asks[name].version, asks[name].env = version, env
        yield asks


def image_for(name, base):
    """The same file for both, so that the release need not build its own."""
    return base.name if name == NEW else str(making.base_image(base))


def proportional(pid):
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return sum(int(words[words.index(key) + 1]) for key in ("Pss_Anon:", "Pss_File:")) << 10


def memory(started):
    """In MB: its share of the guest's RAM, of the rest of the VMM, and of the supervisor."""
    mapped = saved_mapping(vmm := started["vmm"])["Pss"]
    supervisor = int(Path(started["folder"], "supervisor.pid").read_text())
    parts = usage.shared_ram(vmm) + mapped, proportional(vmm) - mapped, proportional(supervisor)
    return [size / 1e6 for size in parts]


def crowd(report, scratch):
    with both(scratch) as asks:
        for name, ask in asks.items():
            options = {"image": image_for(name, bases.DEFAULT), "warm": True}
            crowd = [ask("start", **options) for _ in range(CROWD)]
            rows = [[*parts, sum(parts)] for parts in map(memory, crowd)]
            titles = "the guest's RAM", "the VMM", "the supervisor", "in all"
            samples = dict(zip(titles, zip(*rows, strict=True), strict=True))
            sizes = report.add(
                f"The host's memory for each of {CROWD} sandboxes, {name}", "MB", samples
            )

            def own(vmm=crowd[-1]["vmm"]):
                return (usage.shared_ram(vmm) + saved_mapping(vmm)["Anonymous"]) / 1e6

            before, seconds = own(), ask("run", command=PROGRAMS)
            time.sleep(10)  # For the guest to report the pages that it has freed.
            title = f"One run each of Python, Node, pip and gcc, {name}"
            added = report.add(title, "MB", {"the RAM that they add": [own() - before]})
            report.add(f"{title}: their time", "s", {"in all": [seconds]})
            ask("stop")
    report.target("A waiting sandbox, in MB", sizes["in all"], most=100)
    report.target("Its guest's RAM, in MB", sizes["the guest's RAM"], most=35)
    report.target("The RAM that those programs add, in MB", *added.values(), most=30)


def steps_of_a_start(ask, **options):
    """In ms, by the changes to its folder."""
    libc, times = ctypes.CDLL(None), {}
    with open(libc.inotify_init(), "rb", buffering=0) as events, ThreadPoolExecutor(1) as thread:
        top = os.path.join(os.fsencode(ask.env["KEELVM_HOME"]), b"sandboxes")
        watch = libc.inotify_add_watch(events.fileno(), top, CREATE)
        started = thread.submit(ask, "start", **options)
        while not started.done():
            data = events.read(1 << 16) if select.select([events], [], [], 0.05)[0] else b""
            now = time.time()
            while data:
                where, kind, _, length = struct.unpack_from("iIII", data)
                name, data = data[16 : 16 + length].rstrip(b"\0"), data[16 + length :]
                if where == watch:
                    libc.inotify_add_watch(events.fileno(), top + b"/" + name, CREATE | MOVED_FROM)
                for title, (wanted, start) in MARKS.items():
                    if kind & wanted and name.startswith(start.encode()):
                        times.setdefault(title, now)
    marks = [started.result()["began"], *(times[title] for title in MARKS)]
    steps = {title: (marks[n + 1] - marks[n]) * 1000 for n, title in enumerate(MARKS)}
    return steps | {"in all": (marks[-1] - marks[0]) * 1000}


def hosts_share(report, scratch):
    with both(scratch) as asks:
        options = {name: {"image": image_for(name, bases.MINIMAL), "warm": True} for name in asks}
        samples = {name: [] for name in asks}
        for number in range(12):
            for name, ask in asks.items():
                if number:
                    samples[name].append(steps_of_a_start(ask, **options[name]))
                else:
                    ask("start", **options[name])
                ask("stop")
        totals = {}
        for name, rows in samples.items():
            steps = {title: [row[title] for row in rows] for title in rows[0]}
            totals[name] = report.add(f"From the call until the guest runs, {name}", "ms", steps)[
                "in all"
            ]
        report.target(
            "The host's share of a warm start, against before", totals[NEW] / totals[OLD], most=0.33
        )

        for name, ask in asks.items():
            ask("start", **options[name])

        def command(ask):
            words = ask.version.keelvm_command("exec", ask("name"), "--", "true")
            return timed(partial(subprocess.run, words, env=ask.env, check=True))

        jobs = {
            "A short job": lambda ask: ask("run", command=["true"], times=20),
            "128 MiB in": lambda ask: ask("write", size=SIZE),
            "128 MiB of stdout": lambda ask: ask("run", command=["cat", "/dev/shm/big"]),
            "What `keelvm exec` adds": lambda ask: command(ask) - ask("run", command=["true"]),
        }
        for title, job in jobs.items():
            seconds = report.race(title, {name: partial(job, ask) for name, ask in asks.items()}, 9)
            most = 0.5 if "exec" in title else 1.1
            report.target(f"{title}, against before", seconds[NEW] / seconds[OLD], most=most)
