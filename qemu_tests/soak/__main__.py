"""`make soak`: abuse that is seeded and bounded. The first fault ends it, with a traceback."""

import argparse
import faulthandler
import os
import tempfile
import time
from pathlib import Path

import tests.fixtures  # noqa: F401  It raises the limit on descriptors.
from keelvm import Sandbox
from qemu_tests.soak import copies, crashes, layered, misbehaving, mixed, parsers, races

# Each part's size in full and in short. For `misbehaving`, one case in that many is taken.
PARTS = {
    mixed.mixed: (10_000, 150),
    crashes.boots: (200, 1),
    crashes.interruptions: (12, 1),
    layered.layered: (20, 1),
    copies.copies: (20, 1),
    copies.crowd: (100, 2),
    races.races: (200, 1),
    parsers.parsers: (100_000, 1000),
    misbehaving.misbehaving: (1, 5),
}
HANG = 3600


def main():
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="A few minutes.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        os.environ["KEELVM_HOME"] = home
        try:
            for name in options.parts or parts:
                faulthandler.dump_traceback_later(HANG, exit=True)
                (scratch := Path(home, name)).mkdir()
                began = time.monotonic()
                counts = parts[name](options.seed, scratch, PARTS[parts[name]][options.short])
                print(f"{name}, seed {options.seed}, {time.monotonic() - began:.0f} s")
                print(
                    "".join(f"  {n:>8,} {title}\n" for title, n in counts.items()),
                    end="",
                    flush=True,
                )
        finally:
            for info in Sandbox.list():
                Sandbox.connect(info.name, stopped_ok=True).remove()


main()
