"""`make bench`: keelvm beside its peers and the bare mechanisms under it, in one run."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from qemu_tests.benchmarks import (
    agents,
    calls,
    chart,
    desktop,
    families,
    forks,
    gateway,
    growth,
    importing,
    looking_back,
    mounts,
    native,
    remote,
    sharing,
    shell,
    starts,
    transfers,
    trials,
)
from qemu_tests.benchmarks.report import Report

PARTS = [starts.starts, forks.forks, calls.calls, calls.small_files, calls.idle]
PARTS += [
    shell.shell,
    transfers.files,
    transfers.output,
    transfers.trees,
    mounts.mounts,
    gateway.rules,
    gateway.gateway,
    gateway.paths,
    gateway.download,
    agents.agent,
    agents.repositories,
    desktop.desktop,
    looking_back.history,
    looking_back.changes,
    growth.growth,
    importing.importing,
    families.families,
    trials.trials,
    sharing.crowd,
    sharing.hosts_share,
    starts.stored,
    native.native,
    remote.remote,
    remote.many,
]


def main():
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--json", type=Path, default="bench.json")
    parser.add_argument("--chart", type=Path, default="bench.svg")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    sys.stdout.reconfigure(line_buffering=True)
    report = Report()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        os.environ.update(KEELVM_HOME=home, KEELVM_IMAGE="minimal")
        for name in options.parts or parts:
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                parts[name](report, Path(scratch))
            options.json.write_text(json.dumps(vars(report), indent=2) + "\n")
            options.chart.write_text(chart.draw(report.targets))


main()
