"""Helpers for tests that boot VMs."""

import os
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from keelvm import Sandbox
from keelvm.vmm import layers, usage
from keelvm_build import architectures, cache, debian, disks, ext4
from keelvm_build.images import making
from keelvm_build.images.making import Recipe
from keelvm_build.kernels import kernel
from tests.images import unpack_packages
from tests.support import eventually, sh

ARCH = architectures.choose()  # Of the guests: `make test-arm64` sets KEELVM_ARCH.


def make_harness(folder, name, mount, files=(), manifest=""):
    source = folder / f"{name}.source"
    source.mkdir(exist_ok=True)
    (source / "harness.toml").write_text(f'name = "{name}"\nmount = "{mount}"\n{manifest}')
    for path, text in dict(files).items():
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        (source / path).chmod(0o755)
    disks.harness(source, folder / f"{name}.sqfs")
    return folder / f"{name}.sqfs"


def make_busybox_root(folder, arch=ARCH):
    """One static program, and no library, /etc or Python for anything to be loaded from."""
    (folder / "bin").mkdir(parents=True)
    with cache.scratch() as scratch:
        unpack_packages(scratch, "busybox-static", arch=arch)
        shutil.copy(scratch / "usr/bin/busybox", folder / "bin")
    for name in ("sh", "cat", "echo", "sleep", "true"):
        (folder / "bin" / name).symlink_to("busybox")
    return folder


def busybox_image_file(arch=ARCH):
    def build(into):
        with cache.scratch() as root:
            making.build(Recipe(str(make_busybox_root(root, arch)), arch=arch), into / "image.sqfs")

    return cache.entry(arch.entry("busybox_image"), [], build) / "image.sqfs"


def debian_image_file(*packages, setup="", arch=ARCH):
    def build(into):
        (into / "setup").write_text(setup, newline="\r\n")  # As saved on Windows.
        making.build(
            Recipe(packages=packages, script=into / "setup", arch=arch), into / "image.sqfs"
        )

    name = arch.entry(f"image_with_{packages[0]}")
    return cache.entry(name, [*packages, setup], build) / "image.sqfs"


def systemd_image_file():
    return debian_image_file("systemd-sysv", "dbus")


def kernel_modules(*names):
    """Debian's, by file names that sort into the order to load them."""

    def build(into):
        with cache.scratch() as root:
            debian.unpack([package], root)
            for number, (name, code) in enumerate(kernel.modules(root, names).items()):
                (into / f"{number:02}-{name}.ko").write_bytes(code)

    [package] = debian.files(debian.KERNEL, arch=ARCH)
    folder = cache.entry(ARCH.entry(f"{names[0]}_modules"), [package.name, *names], build)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def describe(name):
    return next((info for info in Sandbox.list() if info.name == name), None)


@contextmanager
def raw_disk(folder):
    """A copy of the disk of a stopped sandbox or of a snapshot, as one file."""
    with cache.scratch() as scratch:
        layers.copy(Path(folder), scratch / "disk")
        yield scratch / "disk"


def is_clean(name):
    """Whether its disk was left with no journal to replay."""
    with raw_disk(describe(name).folder) as disk:
        said = ext4.query(disk, "stats -h")
    return b"has_journal" in said and b"needs_recovery" not in said


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def processes_of(name):
    """The supervisor and the VMM, as the sandbox's own files name them."""
    info = describe(name)
    return [int(Path(info.folder, "supervisor.pid").read_text()), info.vmm_pid]


def memory_held(name):
    """The bytes of a guest's memory that the host holds for this VM alone."""
    return usage.shared_ram(pid := describe(name).vmm_pid) + saved_mapping(pid).get("Anonymous", 0)


def saved_mapping(pid):
    """The counts, in bytes, for a VMM's private mapping of saved memory. Empty if it has none."""
    counts, since = Counter(), None  # Its holes are mapped as plain memory, between its parts.
    for line in Path(f"/proc/{pid}/smaps").read_text(errors="replace").splitlines():
        if not (key := line.split()[0]).endswith(":"):
            is_saved = line.removesuffix(" (deleted)").endswith("/memory")
            if is_saved:
                counts, since = counts + (since or Counter()), Counter()
        elif since is not None and line.endswith(" kB"):
            (counts if is_saved else since)[key[:-1]] += int(line.split()[1]) << 10
    return counts


def check_freed_memory_goes_back(box):
    sh(box, "dd if=/dev/zero of=/dev/shm/held bs=1M count=300")
    full = memory_held(box.name)
    box.files.remove("/dev/shm/held")
    eventually(lambda: memory_held(box.name) < full - (250 << 20), 120)


def sandbox_folders():
    return {path.name for path in Path(os.environ["KEELVM_HOME"], "sandboxes").glob("[!.]*")}


def wakeups(box, seconds):
    """How often PID 1 and the supervisor run in that long, once the last call is well past."""

    def supervisor():
        tasks = Path(f"/proc/{processes_of(box.name)[0]}/task").iterdir()
        return {task.name: (task / "schedstat").read_text().split()[2] for task in tasks}

    def threads(path):
        return dict(line.split() for line in box.files.read_text(path).splitlines())

    count = "grep ctxt_switches /proc/1/task/*/status"
    script = f"sleep 2; {count} > /run/before; sleep {seconds}; {count} > /run/after"
    with Sandbox.connect(box.name) as other:
        job = other.spawn(f"{script}; sleep 1", detach=True)
    time.sleep(2)
    before = supervisor()
    time.sleep(seconds)
    after = supervisor()
    time.sleep(3)  # A call now could still be counted.
    box.attach(job.id).wait()
    first, last = threads("/run/before"), threads("/run/after")
    return {
        "PID 1": sum(int(last[key]) - int(first.get(key, 0)) for key in last),
        "the supervisor": sum(int(after[task]) - int(before.get(task, 0)) for task in after),
    }
