"""Running each fuzzer in a process of its own, with a bound on its memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

TARGETS = ("guest_frames", "host_frames", "folder_stream", "vsock_device", "dns_queries")
# A process inherits its parent's peak of memory, so a small one has to stand in between.
BETWEEN = ["sh", "-c", '"$@"; exit', "sh"]


def parsers(seed, scratch, runs):
    counts = {}
    for target in TARGETS:
        (scratch / target).mkdir()
        flags = [f"-seed={seed + 1}", f"-runs={runs}", "-rss_limit_mb=400", "-timeout=60"]
        done = subprocess.run(
            [*BETWEEN, sys.executable, "-m", "qemu_tests.soak.fuzz", target, *flags],
            cwd=scratch / target,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        assert done.returncode == 0, f"{target}: {done.stdout[-4000:]}"
        inputs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", done.stdout).groups()
        counts |= {f"{target}: inputs": int(inputs), f"{target}: edges reached": int(edges)}
    return counts
