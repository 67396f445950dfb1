"""This checkout as a harness disk, for tests that run pytest inside a guest."""

import shutil
import sys
from pathlib import Path

from keelvm_build import cache, runtime

ROOT = Path(__file__).parent.parent
ENV = {
    "PYTHONPATH": "/suite/repo:/suite/repo/build:/suite/packages",
    "KEELVM_CACHE": "/suite/cache",
    "HYPOTHESIS_STORAGE_DIRECTORY": "/tmp/hypothesis",  # The checkout is read-only.
}
PYTEST = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "--timeout=1200"]

# Large, and imported by no test that runs in a guest. The rest of the lock file goes in.
_LEFT_OUT = {"atheris", "boto3", "botocore", "moto", "mypy", "pip", "playwright", "ruff"}


def fill(source, arch, parts):
    """With Python's packages, and the cache's entries that have `parts` in them."""
    shutil.copytree(ROOT, source / "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    _compile(source)
    shutil.copytree(_packages(arch), source / "packages")
    for part in parts:
        shutil.copytree(part.parent, source / "cache" / part.parent.name, symlinks=True)


def run_pytest(box, *args, **env):
    command, say = ["python3", *PYTEST, *args], sys.stdout.buffer.write
    result = box.run(command, env=env, workdir="/suite/repo", on_stdout=say)
    assert result.exit_code == 0, (result.stdout + result.stderr).decode()
    return result.stdout


def _packages(arch):
    pins = (ROOT / "requirements.lock").read_text().splitlines()
    pins = [pin for pin in pins if pin.partition("=")[0] not in _LEFT_OUT]

    def build(into):
        runtime.install_wheels(into, pins, arch)
        _compile(into)

    return cache.entry(arch.entry("packages_for_nested_tests"), pins, build)


def _compile(folder):
    """For the guest's version of Python, since an emulator is slow to make bytecode."""
    runtime.run_python(["-m", "compileall", "--invalidation-mode=unchecked-hash", "-q", folder])
