"""Many images on one base of 1 GB, as an evaluation has them."""

import gzip
import hashlib
import io
import itertools
import json
import os
import shutil
import subprocess
import tarfile
import time
import zlib
from contextlib import contextmanager

from keelvm import Sandbox
from keelvm_build.architectures import HOST
from keelvm_build.images import bases, making
from tests import images
from tests.support import KEELVM, noise

SIZE = 10**9
OCI = "application/vnd.oci.image"
BARE = """set -e
skopeo copy --quiet --src-tls-verify=false "docker://$0" dir:blobs
gzip -dc $(find blobs -type f -size +10M) | mksquashfs - image -tar -comp lz4 -quiet -no-progress
"""
READ = "find /usr/lib /usr/share -type f -print0 | xargs -0 cat > /dev/null"


class Family:
    """Its base is the default image's files, and others that are half random."""

    def __init__(self, folder, address):
        self.folder, self.address = folder / "layout", address
        (self.folder / "blobs/sha256").mkdir(parents=True)
        (self.folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        with open(root := folder / "root.tar", "wb") as file:
            subprocess.run(["sqfs2tar", making.base_image(bases.DEFAULT)], stdout=file, check=True)
        with tarfile.open(root, "a") as tar:
            while (at := tar.offset) < SIZE:
                info, content = images.entry(f"opt/data/{at}", noise(50_000, at).ljust(100_000))
                tar.addfile(info, io.BytesIO(content))
        self.root, self.base = root, self.layer(root)

    def member(self, number):
        """Returns its reference."""
        own = [images.entry("number", b"%d" % number), images.entry("own", noise(10**6, number))]
        return self.push(number, [self.base, self.layer(images.write_tar(self.folder / "t", own))])

    def in_30_layers(self):
        """The base's files. As with packages, each such as /usr/share/nodejs/a is in one layer."""
        parts = [tarfile.open(self.folder / f"{n}.tar", "w") for n in range(30)]  # noqa: SIM115
        with tarfile.open(self.root) as tar:
            for info in tar:
                package = "/".join(os.path.dirname(info.name).split("/")[:4])
                part = parts[zlib.crc32(os.fsencode(package)) % 30]
                content = tar.extractfile(info) if info.isreg() else None
                (parts[-1] if info.islnk() or info.isdir() else part).addfile(info, content)
        for part in parts:
            part.close()
        return self.push("tall", [self.layer(part.name) for part in parts])

    def layer(self, tar):
        with open(tar, "rb") as file:
            plain = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            return self.blob("layer.v1.tar+gzip", gzip.compress(file.read(), 1)), f"sha256:{plain}"

    def push(self, tag, layers):
        config = {"architecture": HOST.name, "os": "linux"}
        config["rootfs"] = {"type": "layers", "diff_ids": [plain for _, plain in layers]}
        manifest = {"schemaVersion": 2, "layers": [packed for packed, _ in layers]}
        manifest["config"] = self.blob("config.v1+json", json.dumps(config).encode())
        listed = [self.blob("manifest.v1+json", json.dumps(manifest).encode())]
        (self.folder / "index.json").write_text(
            json.dumps({"schemaVersion": 2, "manifests": listed})
        )
        images.push(f"oci:{self.folder}", reference := f"{self.address}/family:{tag}")
        return reference

    def blob(self, kind, content):
        (
            self.folder / "blobs/sha256" / (digest := hashlib.sha256(content).hexdigest())
        ).write_bytes(content)
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


@contextmanager
def serving(folder):
    with images.registry(images.registry_program(), folder) as address:
        yield Family(folder, address)


def seconds(*command, **options):
    os.sync()
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, **options)
    return time.perf_counter() - began


def families(report, scratch):
    def room():
        return int(
            images.tool("du", "-sB1", os.environ["KEELVM_HOME"], f"--exclude={scratch}").split()[0]
        )

    def alone(*command):
        (work := scratch / "work").mkdir()
        taken = seconds(*command, cwd=work, env=os.environ | {"KEELVM_HOME": str(work)})
        shutil.rmtree(work)
        return taken

    def start(image, *flags):
        return seconds(KEELVM, "run", "--image", image, *flags, "--", "true")

    with serving(scratch) as family:
        first, pulled, numbers = family.member(0), [], itertools.count(1)
        start(first)
        seconds(KEELVM, "build", "image", first, "-o", flat := scratch / "flat.sqfs")
        start(flat, "--no-warm")
        before = room()

        def pull_another():
            pulled.append(family.member(next(numbers)))
            return seconds(KEELVM, "images", "pull", pulled[-1])

        contenders = {
            "skopeo and mksquashfs": lambda: alone("sh", "-c", BARE, first),
            "the first": lambda: alone(KEELVM, "images", "pull", first),
            "a further one": pull_another,
        }
        bare, ours, further = report.race("Pulling an image of 1 GB", contenders).values()
        report.target("A first pull, against skopeo and mksquashfs", ours / bare, most=1.3)
        report.target("A further pull, against the first", further / ours, most=0.1)

        count = len(pulled)
        contenders = {
            "layered": lambda: start(pulled.pop()),
            "one file": lambda: start(flat, "--no-warm"),
        }
        layered, cold = report.race("An image's first start", contenders).values()
        report.target("A first start, against a cold one", layered / cold, most=1.0)
        report.target("MB for each further image", (room() - before) / count / 1e6, most=5)

        tall = family.in_30_layers()
        seconds(KEELVM, "images", "pull", tall)

    def read(image):
        with Sandbox.start(image=image, warm=True) as box:
            began = time.perf_counter()
            box.run(READ, check=True)
            return time.perf_counter() - began

    contenders = {"30 layers": lambda: read(tall), "flattened": lambda: read(flat)}
    layered, flattened = report.race(
        "Reading the files of /usr/lib and /usr/share", contenders
    ).values()
    report.target("Reading 30 layers, against one file", layered / flattened, most=1.2)
