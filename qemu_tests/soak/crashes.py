"""Boot after boot, with kills during writes, and kills of commands that are half done."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, cycle, islice

import vsock_rpc
from keelvm import Sandbox
from keelvm.home.folders import Folder
from keelvm_build import cache, disks, programs, runtime
from keelvm_build.host import tools
from qemu_tests.benchmarks.report import timed
from qemu_tests.support import (
    busybox_image_file,
    describe,
    make_busybox_root,
    processes_of,
    raw_disk,
)
from tests.support import KEELVM, eventually, keelvm, noise

ENDINGS = ["VMM", "stop", "VMM", "supervisor", "VMM", "stop", "VMM", "stop"]


def start(name, **options):
    return Sandbox.start(name, image=busybox_image_file(), disk_size="1G", **options)


class Disk:
    """One sandbox, and all that its guest has acknowledged."""

    def __init__(self, name, seed):
        self.name, self.rng = name, random.Random(f"{seed} {name}")
        self.numbers = count()
        self.whole = {}  # By path, the numbers that it may hold: the last acknowledged, or later.
        self.appended = []
        self.counts = Counter()

    def content(self, number):
        return b"%08d" % number + noise(random.Random(number).randrange(50_000), number)

    def check(self, box):
        for path, numbers in self.whole.items():
            data = box.files.read(path) if box.files.exists(path) else None
            assert data in [None if n is None else self.content(n) for n in numbers], path
            numbers[:] = [data and int(data[:8])]
        if self.appended:
            found = box.files.read("/log").split()
            assert len(found) == len(set(found))
            assert set(self.appended) <= set(found)

    def replace(self, box):
        number, path = next(self.numbers), f"/data/{self.rng.randrange(3)}/{self.rng.randrange(4)}"
        self.whole.setdefault(path, [None]).append(number)
        box.files.write(path, self.content(number))
        self.whole[path] = [number]

    def append(self, box):
        box.files.write("/log", (line := b"%08d" % next(self.numbers)) + b"\n", append=True)
        self.appended.append(line)

    def keep_writing(self, box, write):
        with suppress(vsock_rpc.GuestLost):
            for done in count(1):
                write(box)
                self.counts[f"acknowledged {write.__name__} calls"] += 1
                self.written = done

    def boot(self, ending):
        start(self.name).close()
        with vsock_rpc.connect(describe(self.name).address, patience=60) as box:
            self.check(box)
            self.counts["boots"] += 1
            if ending == "stop":
                self.replace(box)
                Sandbox.connect(self.name).stop()
            else:
                self.kill(box, processes_of(self.name)[ending == "VMM"])
                self.counts[f"kills of the {ending}"] += 1
        self.fsck()

    def kill(self, box, pid):
        self.written = 0
        box.spawn(
            ["sh", "-c", "while :; do echo x > /unsynced$((n += 1, n % 99)); done"], detach=True
        )
        with ThreadPoolExecutor() as pool:
            writers = [pool.submit(self.keep_writing, box, w) for w in (self.replace, self.append)]
            try:
                eventually(lambda: self.written or any(writer.done() for writer in writers))
                time.sleep(self.rng.random())
                assert not [writer.exception() for writer in writers if writer.done()]
            finally:
                os.kill(pid, signal.SIGKILL)
                eventually(lambda: describe(self.name).state == "stopped")
                box.close()
        for writer in writers:
            with suppress(vsock_rpc.GuestError):  # The client was closed between two writes.
                writer.result()

    def fsck(self):
        """On a copy, so that the next boot has the journal to replay itself."""
        with raw_disk(describe(self.name).folder) as copy:
            tools.run([programs.find("e2fsck"), "-p", "-E", "journal_only", copy])
            tools.run([programs.find("e2fsck"), "-fn", copy])
        self.counts["clean e2fscks"] += 1


def boots(seed, scratch, total):
    def work(name, share):
        disk = Disk(name, seed)
        for ending in islice(cycle(ENDINGS), share):
            disk.boot(ending)
        with start(name) as box:
            disk.check(box)
            box.remove()
        return disk.counts

    lanes = 3 if total > 3 else 1
    with ThreadPoolExecutor() as pool:
        shares = [len(range(n, total, lanes)) for n in range(lanes)]
        return sum(pool.map(work, [f"boots{n}" for n in range(lanes)], shares), Counter())


def interrupt(words, delay, victim=None, env=None):
    """Kill a command, or another process while it runs. Returns whether that was in time."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([KEELVM, *map(str, words)], env=env, process_group=0, **quiet) as process:
        try:
            process.wait(delay)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.kill((victim and victim()) or -process.pid, signal.SIGKILL)
            process.wait(240)
            return True
    assert process.returncode == 0, words
    return False


def killed_builds(rng, scratch, rounds):
    """Into a cache that has lost its runtime, and over an earlier build of the user's."""
    (own := scratch / "cache").mkdir()
    for entry in [runtime.toolkit(), *cache.entries()["Debian_packages"]]:
        (own / entry.name).symlink_to(entry)
    env = os.environ | {"KEELVM_CACHE": str(own)}
    root = make_busybox_root(scratch / "root")

    def check(output):
        if output.name == "image":
            disks.check_image(output)
        else:
            assert output.read_bytes().rstrip(b"\0").endswith(b"TRAILER!!!")

    for command in islice(cycle([["image", root], ["initramfs"]]), rounds):
        words = ["build", *command, "-o", output := scratch / command[0]]
        took = timed(partial(keelvm, *words, env=env, check=True))
        for entry in [*own.glob("runtime-*"), *own.glob("initramfs-*")]:
            shutil.rmtree(entry)
        yield interrupt(words, took * rng.uniform(0.5, 1), env=env)
        check(output)
        keelvm(*words, env=env, check=True)
        check(output)
        assert not [*own.glob(".*.work-*"), *scratch.glob(".keelvm-*")]
        for entry in [*own.glob("runtime-*"), *own.glob("initramfs-*")]:
            shutil.rmtree(entry)


def living_supervisor():
    folder = Folder.named("saved")
    return folder.in_use() and folder.supervisor_pid()


def killed_saves(rng, scratch, rounds):
    """The command or the supervisor dies during a snapshot, a pause or a resume."""
    cases = [("snapshot", False), ("snapshot", True), ("pause", True), ("resume", True)]
    cases += [("pause", False), ("resume", False)]
    for number, (action, supervisor) in enumerate(islice(cycle(cases), rounds)):
        box = start("saved", exist_ok=True)
        box.files.write("/mark", str(number))
        words = [action, "saved"] if action != "snapshot" else [action, "create", "saved", "cut"]
        victim = living_supervisor if supervisor else None
        if action == "resume":
            box.pause()
        box.close()
        yield interrupt(words, rng.uniform(0.3, 1.3), victim)
        time.sleep(0.5)
        eventually(lambda: not Folder.named("saved").is_saving())
        box = start("saved", exist_ok=True)
        assert box.run(["cat", "/mark"], text=True).stdout == str(number)
        box.close()
        if "cut" in [info.name for info in Sandbox.list_snapshots()]:
            with Sandbox.start(snapshot="cut") as copy:
                assert copy.files.read_text("/mark") == str(number)
            Sandbox.remove_snapshot("cut")
    Sandbox.connect("saved").remove()


def interruptions(seed, scratch, rounds):
    rng = random.Random(seed)
    counts = {
        "builds killed": sum(killed_builds(rng, scratch, rounds)),
        "saves and resumes killed": sum(killed_saves(rng, scratch, rounds)),
    }
    assert rounds == 1 or all(counts.values())
    return counts
