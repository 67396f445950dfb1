"""Making generated code pass `make lint`."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def formatted(path: Path, code: str) -> str:
    """`code` with its imports sorted, as ruff would format it in the file `path`."""
    for command in (["check", "--select", "I", "--fix-only"], ["format"]):
        argv = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", str(path)]
        code = subprocess.check_output(argv, input=code, text=True, cwd=ROOT)
    return code
