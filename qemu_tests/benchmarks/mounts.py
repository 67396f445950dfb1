"""A mounted folder of the host, beside the guest's own disk."""

import tempfile

from keelvm import Sandbox
from qemu_tests.benchmarks.report import clocked

PLACES = {"the guest's disk": "/own", "a mounted folder": "/mounted"}
# Reads go past the page cache, which only the guest's own disk has.
JOBS = {
    "Writing 128 MiB, with a sync": "dd if=/dev/zero of=big bs=1M count=128 conv=fsync",
    "Reading 128 MiB that is not cached": "dd if=big of=/dev/null bs=1M iflag=direct",
    "Writing 500 small files": "for n in $(seq 500); do echo $n > small$n; done",
    "Reading 500 small files": "cat small* > /dev/null",
}


def mounts(report, scratch):
    def run(script, folder):
        return clocked(lambda: box.run(script, workdir=folder, check=True))

    # `scratch` lies in KEELVM_HOME, which no guest may write to.
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as shared,
        Sandbox.start(mounts=[f"{shared}:/mounted:rw"]) as box,
    ):
        box.files.mkdir("/own")
        for title, script in JOBS.items():
            report.race(title, {name: run(script, folder) for name, folder in PLACES.items()})
