"""A tour of keelvm, with timings. `make demo` runs it."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keelvm import Sandbox

SOURCE = Path(__file__).with_name("harness")
DISK = Path(sys.prefix, "demo-harness.sqfs")
NAME = f"demo-{os.getpid()}"
NOTE = "This line was written before the reboot."


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"\n{title}", flush=True)
    began = time.monotonic()
    yield
    print(f"  [{time.monotonic() - began:.2f} s]", flush=True)


def show(text: str) -> None:
    for line in text.splitlines():
        print(f"  {line}", flush=True)


def build_harness() -> None:
    changed = max(path.stat().st_mtime for path in SOURCE.rglob("*"))
    if not DISK.exists() or DISK.stat().st_mtime < changed:
        with step("Build a harness disk"):
            keelvm = Path(sys.executable).with_name("keelvm")
            subprocess.run([keelvm, "build", "harness", SOURCE, "-o", DISK], check=True)


def tour(box: Sandbox) -> None:
    with step("The guest's PID 1"):
        show(box.run(["ps", "-o", "pid,rss,comm,args", "1"], text=True, check=True).stdout)
    with step("A program from the read-only harness disk"):
        show(box.run(["/opt/demo/bin/greet"], text=True, check=True).stdout)
    with step("Output, as it is written"):
        began = time.monotonic()
        for line in box.spawn("for n in 1 2 3; do echo tick $n; sleep 0.5; done").lines():
            show(f"{time.monotonic() - began:.2f} s  {line}")
    with step("A file, sent and read back"):
        box.files.write("/root/note.txt", NOTE)
        show(box.files.read_text("/root/note.txt"))


def main() -> None:
    build_harness()
    with step("Boot, after building what the cache lacks"):
        box = Sandbox.start(NAME, image="minimal", harnesses=[DISK])
    try:
        tour(box)
        with step("Stop"):
            box.stop()
        with step("Boot the same disk again"):
            box = Sandbox.start(NAME)
        with step("The file is still there"):
            show(box.files.read_text("/root/note.txt"))
    finally:
        box.remove()


if __name__ == "__main__":
    main()
