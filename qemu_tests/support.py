"""Helpers for tests that boot VMs."""

import os
import tarfile
from pathlib import Path

from keelvm import Sandbox
from keelvm_build import debian, disks


def make_harness(folder, name, mount, files=()):
    source = folder / f"{name}.source"
    source.mkdir()
    (source / "harness.toml").write_text(f'name = "{name}"\nmount = "{mount}"\n')
    for path, text in dict(files).items():
        (source / path).write_text(text)
        (source / path).chmod(0o755)
    disks.harness(source, folder / f"{name}.sqfs")
    return folder / f"{name}.sqfs"


def make_busybox_image(folder):
    """One static program, and no library, /etc or Python for anything to be loaded from."""
    debian.unpack(list(debian.download("busybox_package", ["busybox-static"]).iterdir()), folder)
    with tarfile.open(folder / "root.tar", "w") as tar:
        tar.add(folder / "usr/bin/busybox", "bin/busybox")
        for name in ("sh", "cat", "echo", "sleep", "true"):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    disks.squash_tar(folder / "root.tar", folder / "busybox.sqfs")
    return folder / "busybox.sqfs"


def describe(name):
    return next((info for info in Sandbox.list() if info.name == name), None)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def processes_of(name):
    """The supervisor and the VMM, as the sandbox's own files name them."""
    info = describe(name)
    return [int(Path(info.folder, "supervisor.pid").read_text()), info.vmm_pid]


def sandbox_folders():
    return {path.name for path in Path(os.environ["KEELVM_HOME"], "sandboxes").glob("[!.]*")}
