"""The README's examples, as they stand. `make test` is what runs this."""

import re
import subprocess
import sys
from pathlib import Path

from qemu_tests import manual

ROOT = Path(__file__).parent.parent
# agents/test_real.py runs the first.
_, FIRST, PYTHON, NAMED = re.findall(
    r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)


def run(*words, folder=ROOT):
    options = {"cwd": folder, "env": manual.environment(), "stdin": subprocess.DEVNULL}
    return subprocess.check_output(words, text=True, **options)


def test_the_first_commands():
    """The install needs a mirror, so mirrors/test_installers.py runs that line."""
    script = re.sub(r"(?m)^(make test|keelvm run --allow).*", "", FIRST)
    assert "written before the reboot" in run("sh", "-ec", script)


def test_the_python():
    assert run(sys.executable, "-c", PYTHON).startswith("0 b'42\\n'\napp\nbin\n")


def test_the_named_sandbox(tmp_path):
    said = run("sh", "-ec", NAMED, folder=tmp_path)
    assert re.search(r"(?s)exited 0 .*echo hello.*open a login shell.*\nA /root/note.txt\n", said)
    assert (tmp_path / "note.txt").read_text() == "hello\n"
