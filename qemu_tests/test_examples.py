"""The two example machines, run as their READMEs say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from keelvm import Sandbox
from qemu_tests import manual
from qemu_tests.support import describe
from tests.support import eventually

EXAMPLES = Path(__file__).parent.with_name("examples")
pytestmark = pytest.mark.slow


def test_agent_box_stops_when_idle_and_goes_on_with_its_work():
    words = [sys.executable, EXAMPLES / "agent_box/box.py", "--idle-timeout=10"]
    with subprocess.Popen(words, stdin=-1, stdout=-1, text=True, env=manual.environment()) as agent:
        print("buy milk", file=agent.stdin, flush=True)
        eventually(lambda: (box := describe("agent-box")) and box.state == "running", 200)
        eventually(lambda: describe("agent-box").state == "stopped", 200)
        said = agent.communicate("it's $HOME\n")[0]
    assert len(re.findall(r"\[booted: init .* s, RPC .* s, harness ready .* s\]", said)) == 2
    assert "buy milk\nit's $HOME\n[scripted stand-in] The notes have 2 lines now." in said
    box = Sandbox.connect("agent-box", stopped_ok=True)
    assert [(r.status, r.secrets) for r in box.egress_log()] == [(200, ["API_KEY"])] * 4
    box.remove()


@pytest.mark.huge
@pytest.mark.timeout(3600)
def test_desktop_box_starts_with_the_last_machines_memory(tmp_path):
    earlier = """git init -q -b main first; cd first; mkdir orders; touch orders/1.md
        echo '- [[orders/1]]: earlier' > index.md; git add .
        git -c user.name=a -c user.email=a@localhost commit -qm a
        git bundle create -q ../memory.bundle --all"""
    manual.run(earlier, tmp_path)
    manual.run(f"python {EXAMPLES}/desktop_box/box.py 抹茶 --state .", tmp_path)
    manual.run("git clone -q memory.bundle after", tmp_path)
    index = (tmp_path / "after/index.md").read_text()
    assert index == "- [[orders/1]]: earlier\n- [[orders/2]]: You have ordered 抹茶\n"
