"""This checkout as a harness disk, for tests that run pytest inside a guest."""

import shutil
import sys
from pathlib import Path

from keelvm_build import cache, runtime

ROOT = Path(__file__).parent.parent
ENV = {
    "PYTHONPATH": "/suite/repo:/suite/repo/build:/suite/packages",
    "KEELVM_CACHE": "/suite/cache",
}
PYTEST = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "--timeout=1200"]

_NEEDED = """
    anyio attrs certifi cffi click cryptography execnet h11 h2 hpack hyperframe idna iniconfig
    msgspec outcome packaging pluggy pygments pyroute2 pytest pytest-timeout pytest-trio
    pytest-xdist sniffio sortedcontainers trio typing-extensions
"""


def fill(source, arch, parts, more_packages=""):
    """With Python's packages, and the cache's entries that have `parts` in them."""
    shutil.copytree(ROOT, source / "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    _compile(source)
    shutil.copytree(_packages(arch, f"{_NEEDED} {more_packages}".split()), source / "packages")
    for part in parts:
        shutil.copytree(part.parent, source / "cache" / part.parent.name, symlinks=True)


def run_pytest(box, *args, **env):
    command, say = ["python3", *PYTEST, *args], sys.stdout.buffer.write
    result = box.run(command, env=env, workdir="/suite/repo", on_stdout=say)
    assert result.exit_code == 0, (result.stdout + result.stderr).decode()
    return result.stdout


def _packages(arch, names):
    pins = (ROOT / "requirements.lock").read_text().split()
    pins = [pin for pin in pins if pin.partition("=")[0] in names]

    def build(into):
        runtime.install_wheels(into, pins, arch)
        _compile(into)

    return cache.entry(arch.entry("packages_for_nested_tests"), pins, build)


def _compile(folder):
    """For the guest's version of Python, since an emulator is slow to make bytecode."""
    runtime.run_python(["-m", "compileall", "--invalidation-mode=unchecked-hash", "-q", folder])
