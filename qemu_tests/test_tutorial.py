"""The tutorial's Python blocks, run as one script, print what the page says that they do."""

import re
import subprocess
import sys

import pytest

from qemu_tests import manual

PAGE = (manual.DOCS / "tutorial.md").read_text()
# The scripted model meets neither of the tools' limits on output.
LARGE_OUTPUT = """
printed = run_command(box, "seq 100000 | tee /numbers")
assert printed.startswith("[exited, code 0, 580895 bytes left out of the middle]\\n1\\n2\\n")
assert printed.endswith("\\n100000\\n") and len(printed) < 8100
assert read_file(box, "/numbers").endswith("\\n[continues at offset 8000]")
assert read_file(box, "/numbers", offset=588888) == "100000\\n"
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.slow
def test_the_script(tmp_path):
    *loop, roll_back = blocks("python")
    (tmp_path / "agent.py").write_text("\n".join([*loop, LARGE_OUTPUT, roll_back]))
    printed = subprocess.check_output([sys.executable, "agent.py"], cwd=tmp_path, text=True)
    assert printed == "Linux\n" + "".join(blocks("text"))
