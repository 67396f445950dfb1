"""Copies that share their saved memory, each of which changes its own at random.

The host keeps what each one's data should be, and compares checksums after every round.
"""

import hashlib
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from keelvm import Sandbox
from keelvm.home import snapshots
from qemu_tests.support import describe, saved_mapping
from tests.support import noise, sh

SIZE = 8 << 20
COPIES = 6
DATA = "/dev/shm/data"
ACTIONS = {"write": 6, "free memory": 2, "fork": 2, "pause": 1, "restore": 1}


def checksum(data):
    return hashlib.sha256(data).hexdigest()


def copies(seed, scratch, rounds):
    rng, counts, first = random.Random(seed), Counter(), noise(SIZE, seed)
    with Sandbox.start(image="minimal") as origin:
        origin.files.write(DATA, first)
        saved = snapshots.path_of(name := origin.snapshot()) / "memory"
    before = checksum(saved.read_bytes())
    boxes = {Sandbox.start(snapshot=name): bytearray(first) for _ in range(COPIES)}
    try:
        for _ in range(rounds):
            for box in [*boxes]:
                [action] = rng.choices([*ACTIONS], [*ACTIONS.values()])
                counts[action] += 1
                if action == "write":
                    at, piece = rng.randrange(SIZE >> 13), rng.randbytes(rng.randrange(1, 1 << 20))
                    script = f"dd of={DATA} bs=4096 seek={at} conv=notrunc status=none"
                    box.run(script, input=piece, check=True)
                    boxes[box][at * 4096 : at * 4096 + len(piece)] = piece
                elif action == "free memory":  # The pages that were the snapshot's go to the host.
                    sh(box, f"cp {DATA} {DATA}.new && mv {DATA}.new {DATA}; sleep 2")
                elif action == "fork":
                    boxes[box.fork()[0]] = boxes[box].copy()
                elif action == "pause":
                    box.pause()
                    box.resume()
                else:
                    box.restore(name)
                    boxes[box] = bytearray(first)
            for box, expected in boxes.items():
                assert saved_mapping(describe(box.name).vmm_pid), "it shares nothing"
                assert sh(box, f"sha256sum {DATA}").split()[0] == checksum(expected)
                counts["checksums"] += 1
            for box in rng.sample([*boxes], len(boxes) - COPIES):
                box.stop()
                del boxes[box]
        assert checksum(saved.read_bytes()) == before
    finally:
        for box in boxes:
            box.stop()
        Sandbox.remove_snapshot(name)
    return counts


def crowd(seed, scratch, count):
    """So many wait at once, and each answers with what it alone was given."""

    def start(number):
        boxes.append(box := Sandbox.start())
        box.files.write(DATA, noise(1 << 18, f"{seed} {number}"))
        return box

    boxes = []
    try:
        with ThreadPoolExecutor(2) as threads:
            waiting = list(threads.map(start, range(count)))
        for number, box in enumerate(waiting):
            said = sh(box, f"sha256sum {DATA}").split()[0]
            assert said == checksum(noise(1 << 18, f"{seed} {number}"))
    finally:
        for box in boxes:
            box.stop()
    return {"sandboxes": count}
