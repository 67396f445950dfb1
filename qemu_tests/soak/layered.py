"""Kills at random moments of what changes a disk's layers: snapshots, merges, restores, prunes."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import cycle, islice

import vsock_rpc
from keelvm import Sandbox
from keelvm.home import folders
from keelvm.home.folders import Folder
from keelvm.vmm import layers
from qemu_tests.benchmarks.report import timed
from qemu_tests.soak.crashes import Disk, interrupt, start
from qemu_tests.support import describe
from tests.support import eventually, keelvm, sh

NAME = "layered"
CASES = [
    ("merge", "VMM"),
    ("restore", "supervisor"),
    ("prune", "command"),
    ("snapshot", "supervisor"),
    ("restore", "VMM"),
    ("prune", "command"),
    ("merge", "supervisor"),
    ("restore", "command"),
    ("prune", "command"),
    ("snapshot", "VMM"),
]
KEPT = 2  # Snapshots, each of which is started after every round.


class History:
    """One sandbox and its snapshots, with what each must hold."""

    def __init__(self, seed, scratch):
        self.rng, self.disk = random.Random(seed), Disk(NAME, seed)
        self.counts, self.folder = self.disk.counts, Folder.named(NAME)
        self.env = os.environ | {"KEELVM_CACHE": str(scratch / "cache")}  # For a prune to empty.
        self.saved = {}  # By a snapshot's name, the state of `disk` when it was begun.
        self.took = {}  # By action, the seconds of the one run that was not cut short.
        self.box = start(NAME, memory="256M")
        self.startup = min(timed(partial(keelvm, "ls", check=True)) for _ in range(2))

    def write(self):
        """With enough beside it that a merge takes a while."""
        sh(self.box, "dd if=/dev/urandom of=/bulk bs=1M count=8 conv=notrunc,fsync")
        for step in (self.disk.replace, self.disk.replace, self.disk.append):
            step(self.box)

    def add_layers(self, count):
        for _ in range(count):
            Sandbox.remove_snapshot(self.box.snapshot())
            self.write()

    def pick(self, victim):
        """During a restore there are two of each."""
        running = [folder for folder in folders.every() if folder.in_use() and folder.run_state()]
        if victim == "command" or not running:
            return None
        folder = self.rng.choice(running)
        return folder.run_state().vmm_pid if victim == "VMM" else folder.supervisor_pid()

    def run(self, action, victim, *words, env=None):
        if action not in self.took:
            self.took[action] = timed(partial(keelvm, *words, env=env, check=True))
            return
        delay = self.rng.uniform(min(self.startup, self.took[action]) * 0.8, self.took[action])
        if interrupt(words, delay, partial(self.pick, victim), env):
            self.counts[f"kills of the {victim} in a {action}"] += 1
            time.sleep(1)  # For what depends on the victim to end.

    def snapshot(self, victim, action="snapshot"):
        name, state = f"s{next(self.disk.numbers)}", deepcopy((self.disk.whole, self.disk.appended))
        with (
            vsock_rpc.connect(self.box.address, patience=60) as guest,
            ThreadPoolExecutor() as pool,
        ):
            writer = pool.submit(self.disk.keep_writing, guest, self.disk.append)
            try:
                self.run(action, victim, "snapshot", "create", NAME, name)
            finally:
                guest.close()
        with suppress(vsock_rpc.GuestError):  # The client was closed.
            writer.result()
        if name in [info.name for info in Sandbox.list_snapshots()]:
            self.saved[name] = state

    def merge(self, victim):
        self.box.pause()
        while len(layers.chain(self.folder.path)) < layers.MAX_DEPTH - 2:
            layers.add_top(self.folder.path)  # Far quicker than so many snapshots.
        self.box.resume()
        self.add_layers(layers.MAX_DEPTH - len(layers.chain(self.folder.path)))
        self.snapshot(victim, "merge")

    def restore(self, victim):
        if not self.saved:
            self.saved[self.box.snapshot()] = deepcopy((self.disk.whole, self.disk.appended))
        name = self.rng.choice(list(self.saved))
        self.box.files.write(mark := f"/before-{next(self.disk.numbers)}", "")
        self.run("restore", victim, "snapshot", "restore", NAME, name)
        self.wake()
        if not self.box.files.exists(mark):
            self.disk.whole, self.disk.appended = deepcopy(self.saved[name])
            self.counts["restores that took effect"] += 1

    def prune(self, victim):
        self.add_layers(2)
        self.forget(self.rng.randrange(KEPT))  # With none left, the disk becomes one raw file.
        self.box.pause()
        self.run("prune", victim, "prune", env=self.env)

    def forget(self, keep):
        for name in list(self.saved)[: max(0, len(self.saved) - keep)]:
            Sandbox.remove_snapshot(name)
            del self.saved[name]

    def wake(self):
        self.box.close()
        eventually(lambda: not self.folder.is_saving())
        if describe(NAME).state == "stopped":
            self.disk.fsck()
        self.box = start(NAME, exist_ok=True)

    def check(self):
        self.wake()
        self.disk.check(self.box)
        self.forget(KEPT)
        for name, state in self.saved.items():
            expected = Disk(name, 0)
            expected.whole, expected.appended = deepcopy(state)
            with Sandbox.start(snapshot=name) as copy:
                sh(copy, "cat /bulk > /dev/null")
                expected.check(copy)
            self.counts["snapshots started and checked"] += 1


def layered(seed, scratch, rounds):
    history = History(seed, scratch)
    unhurt = [(action, None) for action in dict(CASES[:rounds])]  # To learn how long each takes.
    for action, victim in [*unhurt, *islice(cycle(CASES), rounds)]:
        history.write()
        getattr(history, action)(victim)
        history.check()
    history.forget(0)
    history.box.remove()
    return dict(sorted(history.counts.items()))
