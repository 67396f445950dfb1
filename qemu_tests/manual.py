"""Running the commands of the manual's pages as they stand."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from keelvm_build.host import tools
from qemu_tests.support import ARCH, make_busybox_root

DOCS = Path(__file__).parent.with_name("docs")
EMULATED = "-accel kvm -cpu host", "-accel tcg -cpu max"


def block(heading, page="embedding.md"):
    """The first block of code under a heading."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def environment():
    return os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    }


def run(script, folder):
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment(), check=True)


def make_own_root(folder, arch=ARCH):
    """A root that keelvm did not make, with traps for a loader that would read it."""
    root = make_busybox_root(folder / "mine", arch)
    (root / "etc").mkdir()
    (root / "etc/ld.so.preload").write_text("/trap.so\n")
    (root / "modules").mkdir()
    (root / "modules/mine.ko").write_text("not a module")
    tools.run(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "mine.ext4", "16M"])
    return folder / "mine.ext4"


@contextmanager
def vmm(script, folder, last_words="keelvm: stopped"):
    """It must have ended by itself, and well, when the block does."""
    with (
        open(folder / "console", "wb") as console,
        subprocess.Popen(
            ["sh", "-ec", script],
            cwd=folder,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield
            assert process.wait(300) == 0
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            print(said := (folder / "console").read_text(errors="replace"))
    assert last_words in said
    assert "trap.so" not in said


def drive(address, folder):
    script = block("Driving it") + "assert not [m for m in sys.modules if m.startswith('keelvm')]"
    output = subprocess.check_output([sys.executable, "-c", script, address], cwd=folder)
    assert output == b"hello from vm1\n"
