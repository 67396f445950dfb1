"""Importing a large container image, beside the least that skopeo and mksquashfs can do for it."""

import io
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time

from tests import images
from tests.support import KEELVM

LAYERS, FILES, SIZE = 4, 100_000, 2 * 10**9
# The layers have no end marks, so together they are one tar.
BARE = """set -e
skopeo copy --quiet --src-tls-verify=false "docker://$0" dir:blobs
(gzip -dc $(find blobs -type f -size +1M); head -c 1024 /dev/zero) |
    mksquashfs - image -tar -comp lz4 -noappend -quiet -no-progress
"""
# A process inherits its parent's peak, so a small one has to stand between us and the command.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_layer(path, number):
    """Half of each file is random. Sizes vary, since mksquashfs compares all files of one size."""
    sizes = random.Random(number)
    with open(path, "wb") as file:
        tar = tarfile.TarFile(fileobj=file, mode="w")
        for index in range(number, FILES, LAYERS):
            info = tarfile.TarInfo(f"layer{number}/{index // 400}/{index}")
            size = info.size = sizes.randrange(2 * SIZE // FILES)
            tar.addfile(info, io.BytesIO(os.urandom(size // 2).ljust(size, b"x")))
    return path


def importing(report, scratch):
    peaks = {}

    def run(name, *command):
        (work := scratch / "work").mkdir()
        env = os.environ | {"KEELVM_HOME": str(work)}
        began = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", PEAK, *command], cwd=work, env=env)
        seconds = time.perf_counter() - began
        peaks.setdefault(name, []).append(int(peak) / 1000)
        shutil.rmtree(work)
        return seconds

    source = images.oci_layout(scratch, [])
    for number in range(LAYERS):
        layer = write_layer(scratch / "layer", number)
        images.tool("umoci", "raw", "add-layer", "--image", source.removeprefix("oci:"), layer)
    with images.registry(images.registry_program(), scratch) as address:
        images.push(source, reference := f"{address}/large")
        contenders = {
            "skopeo and mksquashfs": lambda: run("bare", "sh", "-c", BARE, reference),
            "keelvm": lambda: run("keelvm", KEELVM, "images", "pull", reference),
        }
        bare, ours = report.race(f"Importing 2 GB in {FILES:,} files", contenders).values()
    report.add("The largest process's peak memory", "MB", peaks)
    report.target("An import, against skopeo and mksquashfs", ours / bare, most=1.5)
