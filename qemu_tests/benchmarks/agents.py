"""keelvm's own share of `keelvm agent`, and how that grows with the repository."""

import os
import random
import subprocess
import sys
import time

from keelvm import Sandbox
from keelvm.agents import spec
from qemu_tests.agents.installing import installed
from qemu_tests.agents.model import KEY
from qemu_tests.benchmarks.report import timed
from tests import repos
from tests.support import KEELVM

# It prints the peak of memory, in kB, of itself and of the largest git that it has run.
MEASURED = """
import resource, sys, time, keelvm
with keelvm.Sandbox.connect("grown") as box:
    began = time.perf_counter()
    path = box.repo.put(sys.argv[1], user="user")
    put = time.perf_counter()
    box.run("echo more >> 0/0.py", workdir=path, user="user", check=True)
    assert box.repo.fetch("back").added == 1
    # Its own ru_maxrss would be its parent's.
    own = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
    peaks = own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(put - began, time.perf_counter() - put, *peaks)
"""


def repository(folder, files, size):
    """Each file is lines of hex digits, which pack to about half, as source does to a third."""
    repos.make(folder, {})
    rng = random.Random(files)
    for number in range(files):
        text = rng.randbytes(size // 2).hex("\n", 40)[:size] + "\n"
        repos.write(folder, {f"{number // 20}/{number}.py": text})
    repos.git(folder, "add", ".")
    repos.git(folder, "-c", "gc.auto=0", "commit", "--quiet", "--message=Begin")
    repos.git(folder, "repack", "-adq", "--window=0")
    return folder


def agent(report, scratch):
    """Codex's disk, rules and settings. In place of its program, a shell notes the time."""
    version = installed("codex", scratch).partition("@")[2]
    text = spec.every()["codex"].read_text().replace("= '''printf", "= '''exec date +%s.%N;")
    (file := scratch / "clock.toml").write_text(text)
    app = repository(scratch / "app", 1000, 4000)
    env = os.environ | {"OPENAI_API_KEY": KEY, "KEELVM_IMAGE": "default", "HOME": str(scratch)}
    env["KEELVM_CACHE"] = os.environ.get("KEELVM_CACHE", os.path.expanduser("~/.cache/keelvm"))

    def until_its_clock(*words):
        """A guest's clock is set to ours at its start."""
        began = time.time()
        done = subprocess.run([KEELVM, *words], cwd=app, env=env, check=True, capture_output=True)
        lines = (done.stdout + done.stderr).splitlines()
        return float(next(line for line in lines if line[:1].isdigit())) - began

    def warm_start():
        with Sandbox.start(image="default") as box:
            box.run(["true"])
            return time.perf_counter()

    contenders = {
        "keelvm agent": lambda: until_its_clock("agent", f"{file}@{version}", "go"),
        "keelvm run": lambda: until_its_clock("run", "date", "+%s.%N"),
        "a warm start in Python": lambda: -time.perf_counter() + warm_start(),
    }
    for work in contenders.values():
        timed(work)
    seconds = report.race("From the command to its process, with 1,000 files", contenders, 5)
    for name in ("keelvm run", "a warm start in Python"):
        report.target(
            f"An agent's start, against {name}", seconds["keelvm agent"] / seconds[name], most=3
        )


def repositories(report, scratch):
    rows = {}
    for files in (10_000, 100_000):
        folder = repository(scratch / f"app-{files}", files, 10_000)
        with Sandbox.start("grown", image="default", memory="4G") as box:
            said = subprocess.check_output([sys.executable, "-c", MEASURED, folder])
            box.remove()
        rows[f"{files:,} files, {files // 100} MB"] = list(map(float, said.split()))
    parts = [("Putting", "s", 1), ("Fetching", "s", 1), ("keelvm's memory", "MB", 1e3)]
    for column, (title, unit, scale) in enumerate([*parts, ("git's memory", "MB", 1e3)]):
        samples = {name: [row[column] / scale] for name, row in rows.items()}
        small, large = report.add(f"A repository: {title}", unit, samples).values()
        report.target(f"{title}, for ten times the repository", large / small, most=12)
